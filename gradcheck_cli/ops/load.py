"""Loads a plan's source in a worker. Ops that import alike are a family, and can share the imports."""

from __future__ import annotations

import hashlib
import importlib
import importlib.util
import pickle
import pickletools
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from gradcheck_cli.capture.calls import ForkedCall, OwnCheckFirst, PickledCall
from gradcheck_cli.isolation.messages import Assignment
from gradcheck_cli.ops.flat_op import OpFactory
from gradcheck_cli.ops.generators import seed_generators
from gradcheck_cli.ops.importing import import_origin, make_importable
from gradcheck_cli.ops.target import TargetFactory
from gradcheck_cli.plans.plan import OpSource
from gradcheck_cli.spec.sources import KernelSource, Symbol, TargetSource

_NAMES_THE_TEST = "PYTEST_CURRENT_TEST"


def open_source(source: OpSource) -> OpFactory:
    """Imports or compiles the op, once. What the user's own code raises passes through unchanged."""
    if isinstance(source, TargetSource):
        return TargetFactory(source)
    if isinstance(source, KernelSource):
        # Imported late: a user's own op has no need of the kernels' build machinery.
        from gradcheck_cli.ops.bundled import open_kernel

        return open_kernel(source.name, source.fault)
    if isinstance(source, PickledCall | ForkedCall | OwnCheckFirst):
        return _open_captured(source)
    raise TypeError(f"cannot open a {type(source).__name__}")


def _open_captured(source: PickledCall | ForkedCall | OwnCheckFirst) -> OpFactory:
    from gradcheck_cli.capture.live.factory import CapturedFactory
    from gradcheck_cli.capture.live.pickling import inherited, unpack

    call = _unwrapped(source)
    live, ambient = unpack(call.payload.read_bytes()) if isinstance(call, PickledCall) else inherited()
    factory = CapturedFactory(live, ambient)
    if isinstance(source, OwnCheckFirst):
        factory.run_own_check(source.settings)
    return factory


def family_of(assignment: Assignment) -> bytes:
    """Returns a name for the ops that can share this one's imports, or nothing. Runs none of their code.

    A spec's ops must name the same files and modules. Captured calls need only the same directory,
    environment and path, since the process that made them had their imports in common too.
    An edit to one of the user's files starts a new family.
    """
    source = _unwrapped(assignment.source)
    traits: object
    if assignment.device not in ("cpu", "cuda", "cuda:0"):
        return b""  # its GPU is chosen before its imports, which starts CUDA
    if isinstance(source, TargetSource):
        traits = source.import_roots, [_identity(symbol) for symbol in _symbols(source)]
    elif isinstance(source, PickledCall):
        around, _ = _opened(source)
        environment = sorted({**around.environment, _NAMES_THE_TEST: ""}.items())
        traits = around.directory, around.path, environment, _last_edit(map(Path, around.files.values()))
    else:
        return b""
    return hashlib.sha256(repr(traits).encode()).digest()


def import_for(source: OpSource) -> None:
    """Makes the imports that opening the source would, and builds nothing. Raises what they raise."""
    source = _unwrapped(source)
    if isinstance(source, TargetSource):
        make_importable(source.import_roots)
        seed_generators(0, idle_gpus=True)  # as TargetFactory does
        for symbol in _symbols(source):
            import_origin(symbol)
    elif isinstance(source, PickledCall):
        from gradcheck_cli.capture.live import factory  # noqa: F401 (opening the call takes it)

        around, body = _opened(source)
        around.adopt()
        for name in dict.fromkeys(_modules_named_in(body)):
            package = name.partition(".")[0]
            # One that no search finds, such as a loose extension, is left to the pickle.
            if package in sys.modules or importlib.util.find_spec(package):
                importlib.import_module(name)


def _unwrapped(source: OpSource) -> OpSource:
    return source.source if isinstance(source, OwnCheckFirst) else source


def _symbols(source: TargetSource) -> list[Symbol]:
    return [symbol for symbol in (source.target, source.factory, source.reference) if symbol]


def _identity(symbol: Symbol) -> object:
    if isinstance(symbol.origin, Path):
        return symbol.origin, _last_edit([symbol.origin])
    return symbol.origin or symbol.attribute.rpartition(".")[0]


def _last_edit(files: Iterable[Path]) -> int:
    return max((file.stat().st_ctime_ns for file in files if file.exists()), default=0)


def _opened(call: PickledCall) -> tuple[Any, bytes]:
    """Returns the call's surroundings, and the call itself still pickled."""
    surroundings, *_, body = pickle.loads(call.payload.read_bytes())
    return surroundings, body


def _modules_named_in(pickled: bytes) -> Iterator[str]:
    """Yields the modules that unpickling would import, in order."""
    memo: list[Any] = []
    under: Any = None  # these two follow the top of the stack, as far as names are concerned
    top: Any = None
    for opcode, argument, _ in pickletools.genops(pickled):
        if opcode.name == "MEMOIZE":
            memo.append(top)
        elif opcode.name == "STACK_GLOBAL":
            yield under
            under, top = None, (under.partition(".")[0], top)
        elif opcode.name != "FRAME":
            under, top = top, memo[argument] if opcode.name.endswith("BINGET") else argument  # type: ignore[index]
            if under == ("cloudpickle", "subimport") and isinstance(top, str):
                yield top

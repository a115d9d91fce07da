"""Loads a plan's source in a worker. Ops that import alike are a family, and can share the imports."""

from __future__ import annotations

import hashlib
import pickle
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from gradcheck_cli.capture.calls import PickledCall
from gradcheck_cli.isolation.messages import Assignment
from gradcheck_cli.ops.flat_op import OpFactory
from gradcheck_cli.ops.importing import import_origin
from gradcheck_cli.ops.target import TargetFactory, prepare_to_import
from gradcheck_cli.plans.plan import OpSource
from gradcheck_cli.spec.sources import KernelSource, Symbol, TargetSource

_NAMES_THE_TEST = "PYTEST_CURRENT_TEST"


def open_source(source: OpSource) -> OpFactory:
    """Imports or compiles the op, once. What the user's own code raises passes through unchanged."""
    if isinstance(source, TargetSource):
        return TargetFactory(source)
    # The other kinds are imported late, since a spec's own op has no need of their machinery.
    if isinstance(source, KernelSource):
        from gradcheck_cli.ops.bundled import open_kernel

        return open_kernel(source.name, source.fault)
    from gradcheck_cli.capture.live.factory import CapturedFactory, inherited

    return CapturedFactory(*_parcel(source).unpack()) if isinstance(source, PickledCall) else inherited()


def family_of(assignment: Assignment) -> bytes:
    """Returns a name for the ops that can share this one's imports, or nothing. Runs none of their code.

    A spec's ops must name the same files and modules. Captured calls need only the same directory,
    environment and path, since the process that made them had their imports in common too.
    An edit to one of the user's files starts a new family.
    """
    source = assignment.source
    traits: object
    if assignment.device not in ("cpu", "cuda", "cuda:0"):
        return b""  # its GPU is chosen before its imports, which starts CUDA
    if isinstance(source, TargetSource):
        traits = source.import_roots, [_identity(symbol) for symbol in _symbols(source)]
    elif isinstance(source, PickledCall):
        parcel = _parcel(source)
        environment = sorted({**parcel.environment, _NAMES_THE_TEST: ""}.items())
        traits = parcel.directory, parcel.path, environment, _last_edit(map(Path, parcel.files.values()))
    else:
        return b""
    return hashlib.sha256(repr(traits).encode()).digest()


def import_for(source: OpSource) -> None:
    """Makes the imports that opening the source would, and builds nothing. Raises what they raise."""
    if isinstance(source, TargetSource):
        prepare_to_import(source)
        for symbol in _symbols(source):
            import_origin(symbol)
    elif isinstance(source, PickledCall):
        from gradcheck_cli.capture.live import factory  # noqa: F401 (opening the call takes it)

        _parcel(source).make_imports()


def _parcel(source: PickledCall) -> Any:
    """Returns the call's `pickling.Parcel`, which runs none of the user's code."""
    return pickle.loads(source.payload.read_bytes())


def _symbols(source: TargetSource) -> list[Symbol]:
    return [symbol for symbol in (source.target, source.factory, source.reference) if symbol]


def _identity(symbol: Symbol) -> object:
    if isinstance(symbol.origin, Path):
        return symbol.origin, _last_edit([symbol.origin])
    return symbol.origin or symbol.attribute.rpartition(".")[0]


def _last_edit(files: Iterable[Path]) -> int:
    return max((file.stat().st_ctime_ns for file in files if file.exists()), default=0)

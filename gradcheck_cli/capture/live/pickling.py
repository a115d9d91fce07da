"""Pickles a call with what it needs of this process, and unpacks it in a worker."""

from __future__ import annotations

import functools
import importlib.util
import io
import os
import pickle
import random
import sys
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import numpy as np
import torch

from gradcheck_cli.capture.live.hook import LiveCall
from gradcheck_cli.capture.live.native import Addresses, Operators, reduce_native, reduce_operator
from gradcheck_cli.capture.live.torch_settings import TorchSettings
from gradcheck_cli.isolation.protection import protect_for_good
from gradcheck_cli.ops.holders import LIBRARIES
from gradcheck_cli.ops.reach import Binding, Reach, led_to
from gradcheck_cli.ops.signatures import is_function_apply
from gradcheck_cli.system.frames import INSTALLED
from gradcheck_cli.system.launching import SCRATCH_VARIABLE, without_our_variables
from gradcheck_cli.torch_internals import REGISTERING_MODULES

_REGISTERING = (*REGISTERING_MODULES, "triton.")
_SWITCHES = (bool, int, float, str, type(None), torch.dtype, FunctionType, staticmethod)
_LEAST_BYTES_APART = 2**18  # a smaller tensor is read faster than a file is mapped
_REASON_LENGTH = 200
_DATA = (torch.Tensor, np.ndarray, list, tuple, dict, set, ModuleType)


@dataclass(frozen=True)
class Parcel:
    """A pickled call, with what a worker needs of the user's process before it can unpickle that."""

    directory: str
    environment: dict[str, str]
    path: list[str]
    files: dict[str, str]  # of the user's own modules, some of which no search of the path would find
    imports: list[str]  # the modules that unpickling will import
    settings: TorchSettings
    operators: Operators
    body: bytes

    def _move_in(self) -> None:
        """Takes on the user's surroundings, and keeps the imports that follow from changing their files."""
        scratch = os.environ[SCRATCH_VARIABLE]
        os.chdir(self.directory)
        os.environ.clear()
        os.environ.update(without_our_variables(self.environment), **{SCRATCH_VARIABLE: scratch})
        protect_for_good(Path(scratch))
        sys.path[:] = self.path
        sys.meta_path.insert(0, _KnownFiles(self.files))

    def make_imports(self) -> None:
        self._move_in()
        for name in self.imports:
            package = name.partition(".")[0]
            # One that no search finds, such as a loose extension, is left to the pickle.
            if package in sys.modules or importlib.util.find_spec(package):
                importlib.import_module(name)

    def unpack(self) -> tuple[LiveCall, TorchSettings]:
        """Returns the call, with this worker set up as the caller's process was."""
        self._move_in()
        self.operators.register()
        call, state = pickle.loads(self.body)
        for home, name, value in state:
            owner = sys.modules.get(home) if isinstance(home, str) else home
            if owner is not None and vars(owner).get(name) is not value:
                with suppress(AttributeError, TypeError):  # an enum, or a class written in C
                    setattr(owner, name, value)
        self.settings.adopt()
        return call, self.settings


class _KnownFiles(dict[str, str]):
    """Finds each of these modules in its file, as an entry of `sys.meta_path`."""

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        return importlib.util.spec_from_file_location(name, self[name]) if name in self else None


def _own_modules() -> dict[str, ModuleType]:
    """Returns the imported modules that are neither installed, nor the script, nor this tool."""
    found = {}
    for name, module in sys.modules.copy().items():
        file = vars(module).get("__file__") if type(module) is ModuleType else None
        is_own = isinstance(file, str) and not file.startswith(INSTALLED)
        if is_own and name.partition(".")[0] not in ("__main__", "__mp_main__", "gradcheck_cli", "torch"):
            found[name] = module
    return found


def _reduce_layout(value: Any) -> Any:
    """Returns a `__reduce__` value for a tensor that is not strided, or NotImplemented.

    torch's own drops `requires_grad` from a sparse tensor, and refuses an mkldnn one.
    """
    if type(value) is not torch.Tensor or value.layout == torch.strided:
        return NotImplemented
    if value.is_mkldnn:
        return _rebuild, (torch.Tensor.to_mkldnn, (value.detach().to_dense(),), value.requires_grad)
    return _rebuild, (*value.__reduce_ex__(pickle.HIGHEST_PROTOCOL), value.requires_grad)


def _rebuild(make: Callable[..., torch.Tensor], args: tuple[Any, ...], requires_grad: bool) -> torch.Tensor:
    return make(*args).requires_grad_(requires_grad)


class _MainGlobals:
    """Unpickles as the globals of a new `__main__`, where torch.compile looks for a script's names."""

    def __reduce__(self) -> Any:
        return _new_main, (getattr(sys.modules["__main__"], "__file__", None),)


def _new_main(file: str | None) -> dict[str, Any]:
    sys.modules["__main__"] = main = ModuleType("__main__")
    if file:
        main.__file__ = file
    return vars(main)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Also carries operators, native libraries and sparse tensors, and refuses what may be an address."""

    def __init__(self, file: io.BytesIO, modules: dict[str, ModuleType], apart: Mapping[int, Path]) -> None:
        """`apart` has, by id, the file of each tensor that a worker maps in place of reading it."""
        super().__init__(file)
        self.imports: dict[str, None] = {}  # the modules that the pickle names, in order
        self._apart = apart
        self._modules = modules
        self._addresses = Addresses()
        self.globals_ref[id(vars(sys.modules["__main__"]))] = _MainGlobals()

    def persistent_id(self, value: Any) -> None:
        """Refuses an integer that may be an address. No other hook sees integers."""
        if type(value) is int and value in self._addresses:
            raise pickle.PicklingError("it holds a number that may be an address")

    def reducer_override(self, value: Any) -> Any:
        if type(value).__module__.startswith(_REGISTERING):
            return self._by_name(value)
        if id(value) in self._apart:
            return functools.partial(torch.load, mmap=True, weights_only=True), (str(self._apart[id(value)]),)
        if is_function_apply(value):
            # cloudpickle would copy torch's own method with its globals, which older releases refuse.
            return getattr, (value.__self__, "apply")
        if type(value) is random.Random:  # some of the 625 numbers in its state would pass for addresses
            return pickle.loads, (pickle.dumps(value),)
        for reduce in (_reduce_layout, reduce_native, reduce_operator):
            if (reduced := reduce(value)) is not NotImplemented:
                return reduced
        reduced = super().reducer_override(value)
        if type(value) is ModuleType:
            self._note_import(vars(value).get("__name__"))
        elif reduced is NotImplemented and issubclass(type(value), type | FunctionType | BuiltinFunctionType):
            self._note_import(value.__module__)
        return reduced

    def _note_import(self, name: Any) -> None:
        if name in sys.modules:
            self.imports[name] = None

    def _by_name(self, value: Any) -> Any:
        """Pickles an object that registers itself, such as a custom op, as its name in a module."""
        for module in self._modules.values():
            for name, candidate in vars(module).items():
                if candidate is value:
                    return getattr, (module, name)
        if type(value).__name__ == "JITFunction":  # a Triton kernel in the script itself
            return type(value), (value.fn, None, value.do_not_specialize)
        if type(value).__module__.startswith("triton."):
            return NotImplemented
        raise pickle.PicklingError(f"no importable module holds this {type(value).__name__}")


def _state(
    reach: Reach, modules: dict[str, ModuleType], apart: Mapping[int, Path]
) -> list[tuple[str | type, str, Any]]:
    """Returns the globals and class attributes that the function reads, each with its module or class.

    A worker imports modules afresh, so it would miss whatever was set, patched or drawn at random in them.
    """
    state: list[tuple[str | type, str, Any]] = []
    for binding, value in reach.bindings.items():
        if _is_state(binding, value, modules):
            with suppress(Exception):  # the import's own value has to do
                _Pickler(io.BytesIO(), modules, apart).dump(value)
                owner = binding.owner
                state.append((owner if isinstance(owner, type) else owner.__name__, binding.name, value))
    return state


def _is_state(binding: Binding, value: Any, modules: dict[str, ModuleType]) -> bool:
    """Whether a worker should get the caller's value of this name, and not that of its own import."""
    owner, kind = binding.owner, type(value)
    home = str(owner.__module__ if isinstance(owner, type) else owner.__name__)
    package = home.partition(".")[0]
    if binding.name[:2] == "__" or package in {"__main__", *LIBRARIES} or package in sys.stdlib_module_names:
        return False
    # An object with no attributes may be a sentinel, which a copy would not be.
    is_data = issubclass(kind, _DATA) or (not issubclass(kind, type) and getattr(value, "__dict__", None))
    return kind in _SWITCHES or (home in modules and bool(is_data))


def _set_apart(idle: tuple[torch.Tensor, ...], folder: Path) -> dict[int, Path]:
    """Saves each large, plain parameter to a file, so that an unused model costs a worker nothing to load."""
    files = {}
    for tensor in idle:
        is_plain = type(tensor) is torch.nn.Parameter and tensor.layout == torch.strided and not vars(tensor)
        if is_plain and tensor.is_cpu and tensor.nbytes >= _LEAST_BYTES_APART:
            files[id(tensor)] = file = folder / f"{id(tensor)}.pt"
            if not file.exists():
                torch.save(tensor, file)
    return files


def pack(call: LiveCall, reach: Reach, folder: Path) -> Parcel:
    """Returns the call, pickled with what it needs of this process. Raises whatever pickling raises.

    The pickle may refer to files in `folder`.
    """
    inputs = {id(tensor) for tensor in call.tensors}
    held = (tensor for key, tensor in reach.tensors.items() if key not in inputs)
    if led_to(held, (value for value in call.arguments if isinstance(value, torch.Tensor))):
        raise pickle.PicklingError("it holds a tensor that was computed from an input")
    modules, body = _own_modules(), io.BytesIO()
    apart = _set_apart(call.idle, folder)
    pickler = _Pickler(body, modules, apart)
    pickler.dump((call, _state(reach, modules, apart)))
    return Parcel(
        str(Path.cwd()),
        dict(os.environ),
        list(sys.path),
        {name: str(module.__file__) for name, module in modules.items()},
        list(pickler.imports),
        TorchSettings.now(),
        Operators.named_in(reach.names, modules),
        body.getvalue(),
    )


def save(call: LiveCall, file: Path, reach: Reach | None = None) -> str | None:
    """Pickles the call to the file. Returns the reason if it could not."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            parcel = pack(call, reach or Reach(call.function, call.constants), file.parent)
        file.write_bytes(pickle.dumps(parcel))
    except Exception as error:
        return (str(error) or type(error).__name__).partition("\n")[0].partition(". ")[0][:_REASON_LENGTH]
    return None

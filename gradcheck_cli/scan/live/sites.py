"""The user's line and the module behind each node, found cheaply enough for every node of every step."""

from __future__ import annotations

import functools
import gc
import sys
import weakref
from collections.abc import Callable, Collection
from types import FrameType
from typing import Any

from torch.nn import Module

from gradcheck_cli.scan.journal import Site
from gradcheck_cli.system.frames import INSTALLED, is_machinery
from gradcheck_cli.torch_internals.graph import MODULE_CALL, is_wrapper

_MACHINERY, _LIBRARY, _OWN = range(3)
_Line = tuple[str, int]


class CallSite(list[str]):
    """Where a node was made. As a list it is the traceback that torch prints if the node's backward fails."""

    line: str | None
    library_line: str | None
    module: weakref.ref[Module] | None


@functools.cache
def _whose(file: str) -> int:
    return _MACHINERY if is_machinery(file) else _LIBRARY if file.startswith(INSTALLED) else _OWN


class Sites:
    def __init__(self) -> None:
        self._origins: dict[tuple[_Line | None, _Line | None, int], CallSite] = {}
        self._paths: weakref.WeakValueDictionary[tuple[int, str], Module] = weakref.WeakValueDictionary()
        self._path_of: dict[int, str] = {}
        self._kept: list[Module] | None = None

    def keep_models(self) -> None:
        """Keeps them alive, so that their parts still have names once the script has returned."""
        self._kept = _models() if self._kept is None else self._kept

    def here(self, traceback: Callable[[], list[str]] | None = None, outside: str = "") -> CallSite:
        """Returns the origin of what is on the stack now, or of the call of torch's function `outside`.

        `traceback` gives its text, in place of one line.
        """
        frame: FrameType | None = sys._getframe(1)
        while (
            outside
            and frame
            and (frame.f_code.co_name, _whose(frame.f_code.co_filename)) != (outside, _MACHINERY)
        ):
            frame = frame.f_back
        own = library = module = None
        while frame and not (own and module is not None):
            code = frame.f_code
            whose = _whose(code.co_filename)
            if whose == _MACHINERY:
                if module is None and code.co_name == MODULE_CALL:
                    module = frame.f_locals.get("self")
            elif own is None and whose == _OWN:
                own = code.co_filename, frame.f_lineno
            elif own is None and library is None:
                library = code.co_filename, frame.f_lineno
            frame = frame.f_back
        if traceback:
            return _origin(own, library, module, traceback())
        known = self._origins.get(key := (own, library, id(module)))
        if known is None or (known.module is not None and known.module() is not module):
            text = [f'  File "{file}", line {line}\n' for file, line in filter(None, (own, library))]
            known = self._origins[key] = _origin(own, library, module, text)
        return known

    def site(self, origin: object, step: int) -> Site:
        if not isinstance(origin, CallSite):
            return Site(step=step)
        module = origin.module() if origin.module else None
        return Site(origin.line, origin.library_line, None if module is None else self.path(module), step)

    def path(self, module: Module) -> str:
        """Returns its path in the largest model that holds it. A whole model goes by its class."""
        if self._paths.get((id(module), self._path_of.get(id(module), ""))) is not module:
            for model in _models():
                for path, part in model.named_modules():
                    named = ".".join(word for word in path.split(".") if word != "_orig_mod")
                    self._path_of[id(part)] = named = named or type(part).__name__
                    self._paths[id(part), named] = part
        return self._path_of.get(id(module), type(module).__name__)


def named_parameters(among: Collection[int]) -> list[tuple[str, Any]]:
    """Returns the parameters of the models that hold one with any of these ids.

    Each comes once, by its path in the largest model. On a clash, its model's class comes first.
    """
    models = [model for model in reversed(_models()) if any(id(each) in among for each in model.parameters())]
    named: dict[int, tuple[str, Any]] = {}
    taken: set[str] = set()
    for model in models:
        own = dict(model.named_parameters())
        prefix = "" if taken.isdisjoint(own) else f"{type(model).__name__}."
        taken.update(own)
        for name, parameter in own.items():
            named.setdefault(id(parameter), (prefix + name.replace("_orig_mod.", ""), parameter))
    return list(named.values())


def name_of_parameter(parameter: object) -> str | None:
    return next((name for name, own in named_parameters([id(parameter)]) if own is parameter), None)


def _models() -> list[Module]:
    """Returns the modules that no other holds, the smallest first."""
    modules = [
        found
        for found in gc.get_objects()
        if issubclass(type(found), Module) and "_modules" in vars(found) and not is_wrapper(found)
    ]
    held = {id(child) for module in modules for child in module.children()}
    return sorted((m for m in modules if id(m) not in held), key=lambda model: len(list(model.modules())))


def _origin(own: _Line | None, library: _Line | None, module: Module | None, text: list[str]) -> CallSite:
    origin = CallSite(text)
    lines = [f"{file}:{line}" for file, line in filter(None, (own, library))]
    origin.line, origin.library_line, *_ = *lines, None, None
    origin.module = None if module is None else weakref.ref(module)
    return origin

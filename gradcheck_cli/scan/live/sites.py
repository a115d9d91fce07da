"""The user's line and the module behind each node, found cheaply enough for every node of every step."""

from __future__ import annotations

import functools
import gc
import sys
import weakref
from collections.abc import Collection
from types import FrameType
from typing import Any

from torch.nn import Module

from gradcheck_cli.scan.journal import Site
from gradcheck_cli.system.frames import INSTALLED, is_machinery
from gradcheck_cli.torch_internals.graph import MODULE_CALL, is_wrapper

_is_machinery = functools.cache(is_machinery)
_Line = tuple[str, int]


class CallSite(list[str]):
    """Where a node was made. As a list it is the traceback that torch prints if the node's backward fails."""

    __slots__ = ("library_line", "line", "module")

    def __init__(self, own: _Line | None, library: _Line | None, module: Module | None) -> None:
        self[:], self.line, self.library_line = _in_words(own, library)
        self.module = None if module is None else weakref.ref(module)


@functools.cache
def _in_words(*lines: _Line | None) -> tuple[list[str], str | None, str | None]:
    """Returns the lines as a traceback, and the first two as "file:line"."""
    known = list(filter(None, lines))
    first, second, *_ = *(f"{file}:{line}" for file, line in known), None, None
    return [f'  File "{file}", line {line}\n' for file, line in known], first, second


class Sites:
    def __init__(self) -> None:
        self._paths: weakref.WeakKeyDictionary[Module, str] = weakref.WeakKeyDictionary()
        self._kept: list[Module] | None = None

    def keep_models(self) -> None:
        """Keeps them alive, so that their parts still have names once the script has returned."""
        self._kept = _models() if self._kept is None else self._kept

    def here(self, outside: str = "") -> CallSite:
        """Returns the origin of what is on the stack now, or of the call of torch's function `outside`."""
        frame: FrameType | None = sys._getframe(1)
        own = library = module = None
        while frame and (own is None or module is None):
            file, function = frame.f_code.co_filename, frame.f_code.co_name
            if outside:
                outside = "" if function == outside and _is_machinery(file) else outside
            elif _is_machinery(file):
                if module is None and function == MODULE_CALL:
                    module = frame.f_locals.get("self")
            elif own is None and file.startswith(INSTALLED):
                library = library or (file, frame.f_lineno)
            elif own is None:
                own = file, frame.f_lineno
            frame = frame.f_back
        return CallSite(own, library, module)

    def site(self, origin: object, step: int) -> Site:
        if not isinstance(origin, CallSite):
            return Site(step=step)
        module = origin.module() if origin.module else None
        return Site(origin.line, origin.library_line, None if module is None else self._path(module), step)

    def _path(self, module: Module) -> str:
        """Returns its path in the largest model that holds it. A whole model goes by its class."""
        if module not in self._paths:
            for path, part in (named for model in _models() for named in model.named_modules()):
                self._paths[part] = _unwrapped(path) or type(part).__name__
        return self._paths.setdefault(module, type(module).__name__)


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
            named.setdefault(id(parameter), (prefix + _unwrapped(name), parameter))
    return list(named.values())


def _unwrapped(path: str) -> str:
    """Returns the path without the level that torch.compile adds."""
    return ".".join(word for word in path.split(".") if word != "_orig_mod")


def _models() -> list[Module]:
    """Returns the modules that no other holds, the smallest first."""
    modules = [
        found
        for found in gc.get_objects()
        if issubclass(type(found), Module) and "_modules" in vars(found) and not is_wrapper(found)
    ]
    held = {id(child) for module in modules for child in module.children()}
    return sorted((m for m in modules if id(m) not in held), key=lambda model: len(list(model.modules())))

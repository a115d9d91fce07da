"""Starts the watcher once the script imports torch, so that what the script sets before that still counts."""

from __future__ import annotations

import atexit
import importlib.util
import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from gradcheck_cli.scan.journal import FOLDER_VARIABLE, Folder


class _AfterImport:
    """A finder that lends one module's loader a last step."""

    def __init__(self, name: str, act: Callable[[], object]) -> None:
        self._name, self._act, self._searching = name, act, False

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_act(module: ModuleType) -> None:
            execute(module)
            if self in sys.meta_path:
                sys.meta_path.remove(self)
                self._act()

        spec.loader.exec_module = execute_and_act  # type: ignore[method-assign]
        return spec


def after_import(name: str, act: Callable[[], object]) -> None:
    if name in sys.modules:
        act()
    else:
        sys.meta_path.insert(0, _AfterImport(name, act))


def _record_error(folder: Folder) -> None:
    if (error := getattr(sys, "last_value", None)) is not None and folder.path.exists():
        folder.write(os.getpid(), "error", f"{type(error).__name__}: {error}")


def start() -> None:
    folder = Folder(Path(os.environ[FOLDER_VARIABLE]))

    def watch() -> None:
        if folder.is_held("scan") and (steps := folder.read("scan", "steps")) is not None:
            from gradcheck_cli.scan.live.watcher import Watcher

            Watcher(folder, steps).install(after_import)

    atexit.register(_record_error, folder)
    after_import("torch", watch)

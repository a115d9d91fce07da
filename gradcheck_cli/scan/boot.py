"""Starts the watcher once the script imports torch, so that what the script sets before that still counts."""

from __future__ import annotations

from typing import TYPE_CHECKING

from gradcheck_cli.supervision.folder import COMMAND
from gradcheck_cli.system.after_import import after_import

if TYPE_CHECKING:
    from gradcheck_cli.supervision.resident import Resident


def start(resident: Resident) -> None:
    def watch() -> None:
        if (settings := resident.folder.read(COMMAND, "settings")) is not None:
            from gradcheck_cli.scan.live.watcher import Watcher

            Watcher(resident.folder, settings, resident).install(after_import)

    after_import("torch", resident.owning_failures(watch))

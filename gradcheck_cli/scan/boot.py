"""Starts the watcher in each of the script's processes, once that has imported torch."""

from __future__ import annotations

from gradcheck_cli.scan.live.watcher import Watcher
from gradcheck_cli.supervision.folder import COMMAND
from gradcheck_cli.supervision.resident import Resident
from gradcheck_cli.system.after_import import after_import


def start(resident: Resident) -> None:
    if (settings := resident.folder.read(COMMAND, "settings")) is not None:
        Watcher(resident.folder, settings, resident).install(after_import)

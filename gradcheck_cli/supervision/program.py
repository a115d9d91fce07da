"""What to run, and what its processes are to do. All of it is plain data."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from gradcheck_cli.results.quoting import shell_command

_SECRET_FLAG = re.compile(r"token|key|secret|passw|auth|credential", re.IGNORECASE)
# A short word or a number is a setting, and may also be a word of the report's own.
_SETTING = re.compile(r"-.*|[A-Za-z_-]{1,15}|[\d.e+-]{1,9}|.{0,5}|b?(float|int|complex)\d+|cuda:\d+")
_SHORTEST_SECRET = 4
_KEPT_OF_A_VALUE = 16  # characters that a report keeps, at least, of a value that it cuts short
HIDDEN = "***"


@dataclass(frozen=True)
class Program:
    """A script or a module to run, with its arguments."""

    target: str  # a script's path, or a module's name
    arguments: tuple[str, ...] = ()
    is_module: bool = False

    @property
    def name_words(self) -> list[str]:
        """The words that name it on a command line, after the options."""
        lead = ["-m"] if self.is_module else ["--"] if self.target.startswith("-") else []
        return [*lead, self.target]

    def command(self, verb: str, flags: Sequence[str]) -> str:
        """Returns a command for a report. It leaves out the script's arguments, which may hold a secret."""
        reminder = "  # and the script's own arguments" if self.arguments else ""
        return shell_command("gradcheck-doctor", verb, *flags, *self.name_words) + reminder

    def without_secrets(self, text: str) -> str:
        """Returns the text with each argument hidden that may be a secret, as an error may quote one."""
        for value in sorted(self._secrets(), key=len, reverse=True):
            cut_short = r"[^\s'\"]*" if len(value) > _KEPT_OF_A_VALUE else ""
            text = re.sub(
                f"{re.escape(value)}|{re.escape(value[:_KEPT_OF_A_VALUE])}{cut_short}", HIDDEN, text
            )
        return text

    def _secrets(self) -> set[str]:
        secrets = set()
        for before, argument in zip(("", *self.arguments), self.arguments, strict=False):
            flag, equals, value = argument.partition("=")
            is_named = equals and value and re.fullmatch(r"[\w.+-]+", flag)
            flag, value = (flag, value) if is_named else (before, argument)
            if (
                _SECRET_FLAG.search(flag) and len(value) >= _SHORTEST_SECRET and not value.startswith("--")
            ) or (not _SETTING.fullmatch(value) and not _is_path(value)):
                secrets.add(value)
        return secrets


def _is_path(text: str) -> bool:
    try:
        return Path(text).exists()
    except OSError:
        return False


@dataclass(frozen=True)
class Task:
    """One run of a program."""

    observer: str  # "module:function", which gets a process's `Resident` once that has imported torch
    patience: float  # seconds that a stop waits for the writes under way
    is_repeat: bool = False  # it has run before, so what it writes is thrown away
    observes_children: bool = True
    seed: int | None = None  # for the generators of the script's own process, before its first line
    ignored_files: tuple[str, ...] = ()  # how the paths begin that are no output of the script's


def is_janitor(command_line: str) -> bool:
    """Whether this is a helper process that frees others' shared memory once they have ended."""
    return "multiprocessing.resource_tracker" in command_line or "torch_shm_manager" in command_line

"""Finds the forward call that anomaly mode printed for a failing backward."""

from __future__ import annotations

import re
from dataclasses import dataclass
from itertools import islice

from gradcheck_cli.explain.log import Log

WARNING = "traceback of forward call that caused the error"

_MAX_WARNINGS = 200
_STACK = 40_000
_FRAME = r"""file \\?"([^"]{1,400}?)\\?", line (\d{1,7}), in \S{1,100} """
_END_OF_STACK = r"\(triggered internally|\(function |previous calculation|traceback \(most|error: |warning: "
_TORCHS_OWN = r"[/\\]torch[/\\]"


@dataclass(frozen=True)
class ForwardCall:
    node: str | None  # the backward that failed, in lower case
    warning: int
    location: str  # file:line
    frame: int
    statement: int | None


def find_forward_calls(log: Log) -> list[ForwardCall]:
    calls = (_forward_call(log, found) for found in islice(log.find(WARNING), _MAX_WARNINGS))
    return [call for call in calls if call]


def call_behind(log: Log, calls: list[ForwardCall], earliest: int, position: int) -> ForwardCall | None:
    """Returns the call that the error at `position` belongs to. It stands above, or where pytest moved it."""
    named = log.search(r"function '(\w{1,120})' returned ", position - 150, position + 10)
    fitting = [call for call in calls if named is None or call.node in (None, named[1])]
    if above := [call for call in fitting if earliest <= call.warning <= position]:
        return above[-1]
    from_anomaly_mode = named or log.search("the backtrace further above", position, position + 600)
    return fitting[0] if from_anomaly_mode and len({call.location for call in fitting}) == 1 else None


def _forward_call(log: Log, warning: re.Match[str]) -> ForwardCall | None:
    closing = log.search(_END_OF_STACK, warning.end(), warning.end() + _STACK)
    end = closing.start() if closing else warning.end() + _STACK
    frames = log.search_all(_FRAME, warning.end(), end)
    if not frames:
        return None
    frame = next((frame for frame in reversed(frames) if not re.search(_TORCHS_OWN, frame[1])), frames[-1])
    node = log.search(r"error detected in (\S{1,120})\. $", warning.start() - 150, warning.start())
    has_source = frame.end() < min(end, len(log.words)) and not log.words.startswith("file ", frame.end())
    return ForwardCall(
        node=node[1] if node else None,
        warning=warning.start(),
        location=f"{log.as_written(*frame.span(1))}:{frame[2]}",
        frame=frame.start(),
        statement=frame.end() if has_source else None,
    )

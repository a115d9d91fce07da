"""Progress on stderr: live in a terminal, plain lines anywhere else."""

from __future__ import annotations

import threading
import time

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from gradcheck_cli.report import wording
from gradcheck_cli.report.terminal import TONE_STYLES
from gradcheck_cli.report.text import log_line
from gradcheck_cli.results.model import OpResult, label

# A log needs a sign of life from a slow op, but not its every step.
_SECONDS_BETWEEN_LINES = 10.0


class ProgressDisplay:
    """Shows what each op is doing, and keeps the finished results. Safe to call from several threads."""

    def __init__(self, console: Console, total: int | None) -> None:
        self.results: list[OpResult] = []
        self._console = console
        self._total = total
        self._lock = threading.Lock()
        self._activities: dict[str, str] = {}
        self._verdicts: dict[str, Text] = {}  # of the ops that are still at work
        self._last_line_at: dict[str, float] = {}
        self._started_at = time.monotonic()
        self._live = Live(console=console, get_renderable=self._status, transient=True, redirect_stdout=False)

    def __enter__(self) -> ProgressDisplay:
        if self._console.is_interactive:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def stage(self, op: str, activity: str) -> None:
        with self._lock:
            self._activities[op] = activity
            now, last = time.monotonic(), self._last_line_at.get(op)
            if not self._console.is_interactive and (last is None or now - last >= _SECONDS_BETWEEN_LINES):
                self._last_line_at[op] = now
                self._console.print(f"{self._counter()} {log_line(op)}: {log_line(activity)}", soft_wrap=True)

    def judged(self, result: OpResult) -> None:
        """Shows a verdict while its fix has yet to run."""
        with self._lock:
            self._verdicts[result.name] = _verdict(result)
            # Any other op finishes at once, and a log would get the same line twice.
            if not self._console.is_interactive and (result.defect is False or result.verdict == "memory"):
                self._print(result, ", running the fix" if result.defect is False else ", tracing it")

    def finished(self, result: OpResult) -> None:
        with self._lock:
            self._verdicts.pop(result.name, None)
            self._activities.pop(result.name, None)
            self.results.append(result)
            self._print(result)

    def _print(self, result: OpResult, more: str = "") -> None:
        line = Text.assemble(f"{self._counter()} {log_line(result.name)}: ", _verdict(result))
        self._console.print(line.append(f" ({result.seconds:.1f} s){more}", "dim"), soft_wrap=True)

    def _counter(self) -> str:
        return f"[{len(self.results)}]" if self._total is None else f"[{len(self.results)}/{self._total}]"

    def _status(self) -> Group:
        # Takes no lock: Live calls it while holding its own, which printing under ours waits for.
        lines = [Text(f"{self._counter()} checking, {time.monotonic() - self._started_at:.0f} s", "dim")]
        for op, doing in self._activities.copy().items():
            lead, activity = f"  {log_line(op)}: ", log_line(doing)
            if verdict := self._verdicts.get(op):
                lines.append(Text.assemble((lead, "dim"), verdict, (f", {activity}", "dim")))
            else:
                lines.append(Text(lead + activity, "dim"))
        return Group(*(Text.assemble(line, no_wrap=True, overflow="crop") for line in lines))


def _verdict(result: OpResult) -> Text:
    return Text(label(result), TONE_STYLES[wording.tone(result)])

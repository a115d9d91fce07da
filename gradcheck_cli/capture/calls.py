"""A captured call as plain data, and the sources from which a worker gets it back."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from gradcheck_cli.checks.stock.data import read_stock_error
from gradcheck_cli.messages import spoils_process
from gradcheck_cli.model import FixSettings, StockCheck, TrialOutcome
from gradcheck_cli.options import PlanOptions, read_modes
from gradcheck_cli.plan import OpSource, Setting

_MESSAGE_LINES = 3
MESSAGE_LENGTH = 600  # of an error that a report quotes, so that it stays a few lines long
_JACOBIANS_LENGTH = 3000  # less than a worker passes on

# The modes that each of stock's options asks for.
MODES_OF_OPTION = {
    "check_forward_ad": ("forward",),
    "check_fwd_over_rev": ("forward",),
    "check_batched_grad": ("vmap",),
    "check_batched_forward_grad": ("forward", "vmap"),
}


def relative_to_cwd(site: str) -> str:
    path = Path(site)
    return str(path.relative_to(Path.cwd())) if path.is_relative_to(Path.cwd()) else site


@dataclass(frozen=True)
class Key:
    """Names the same call in every run of a script or test."""

    site: str  # "file:line"
    occurrence: int = 1

    @property
    def name(self) -> str:
        """The name in reports: "test.py:12", or "test.py:12#3" for the third call from that line."""
        return relative_to_cwd(self.site) + (f"#{self.occurrence}" if self.occurrence > 1 else "")


@dataclass(frozen=True)
class CapturedCall:
    key: Key
    stock_check: StockCheck
    function: str = "a function"
    inputs: str = "..."  # such as "x: float32[2, 3], stride: 2"
    size: int = 0  # elements that are checked
    dtype: str = "float64"
    device: str = "cpu"
    setting: Setting = field(default_factory=Setting)
    extras: tuple[str, ...] = ()  # arguments that ask stock for something that our trials do not repeat
    kind: str = ""  # equal for calls that reach the same code from the same stack with the same options
    variant: str = ""  # equal where the shapes, numbers and strings that they reach are equal too
    notes: tuple[str, ...] = ()
    payload: Path | None = None
    unpicklable: str | None = None  # why there is no payload
    obstacle: str | None = None  # why no probe can say anything of this call
    is_native: bool = False  # it reaches compiled code, whose state a pickle cannot carry
    identity: str = ""  # of the checked function, without its line
    masked: bool = False

    @property
    def modes(self) -> tuple[str, ...]:
        """Those that its options ask for."""
        return read_modes([mode for extra in self.extras for mode in MODES_OF_OPTION.get(extra, ())])

    def unprobed(self, checked: Collection[str]) -> list[str]:
        """Returns its options that a diagnosis which checked these things has not examined."""
        return [name for name in self.extras if not set(MODES_OF_OPTION.get(name, [name])) <= set(checked)]


@dataclass(frozen=True)
class Ending:
    """How the user's own call ended."""

    outcome: TrialOutcome
    message: str = ""
    jacobians: str = ""  # as a mismatch prints them
    waved_through: bool = False  # it failed, but the caller was told that it passed
    generators: bytes | None = None  # their state afterwards, for a run that skips the call

    @property
    def failed(self) -> bool:
        return self.outcome != "pass"

    @property
    def spoils_process(self) -> bool:
        return spoils_process(self.message.partition(":")[0], self.message)

    @classmethod
    def raised(cls, name: str, message: str) -> Ending:
        lines = message.strip().splitlines()[:_MESSAGE_LINES] or [""]
        if name != "GradcheckError":
            return cls("exception", f"{name}: {' '.join(lines)}"[:MESSAGE_LENGTH])
        result = read_stock_error(message)
        jacobians = message.strip()[:_JACOBIANS_LENGTH].strip() if result.outcome == "mismatch" else ""
        return cls(result.outcome, result.detail or "Backward is not reentrant", jacobians)


@dataclass(frozen=True)
class Script:
    path: str
    arguments: tuple[str, ...]
    seed: int
    directory: str


@dataclass(frozen=True)
class PytestItem:
    node_id: str
    selector: str  # picks the test from pytest's directory
    file: str
    arguments: tuple[str, ...]  # pytest's own
    directory: str
    generators: bytes  # their state as the test began
    options: PlanOptions  # for each of its calls

    @property
    def function_name(self) -> str:
        return self.node_id.partition("::")[2].partition("[")[0].rpartition("::")[2]


Origin = Script | PytestItem


@dataclass(frozen=True)
class PickledCall(OpSource):
    payload: Path


@dataclass(frozen=True)
class RerunCall(OpSource):
    """A call that a worker gets by running the script or test again, as far as that call."""

    origin: Origin
    log: Path
    key: Key


@dataclass(frozen=True)
class OwnCheckFirst(OpSource):
    """A source that, as it is opened, makes the user's own check and raises what that raises."""

    source: PickledCall | RerunCall
    settings: FixSettings | None = None  # in place of the call's dtype and tolerances

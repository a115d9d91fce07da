"""A captured call as plain data, and the sources from which a worker gets it back."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path

from gradcheck_cli.checks.stock.data import read_stock_error
from gradcheck_cli.isolation.messages import spoils_process
from gradcheck_cli.plans.options import PlanOptions, read_modes
from gradcheck_cli.plans.plan import OpPlan, OpSource, Setting
from gradcheck_cli.results.model import Obligation, OpResult, StockCheck, TrialOutcome
from gradcheck_cli.results.quoting import shell_command
from gradcheck_cli.supervision.program import Program
from gradcheck_cli.supervision.secrets import without_secrets
from gradcheck_cli.system.frames import relative_to_cwd

_MESSAGE_LINES = 3
MESSAGE_LENGTH = 600  # of an error that a report quotes, so that it stays a few lines long
_JACOBIANS_LENGTH = 3000  # less than a worker passes on

# The modes that each of gradcheck's options asks for.
MODES_OF_OPTION = {
    "check_forward_ad": ("forward",),
    "check_fwd_over_rev": ("forward",),
    "check_batched_grad": ("vmap",),
    "check_batched_forward_grad": ("forward", "vmap"),
}


@dataclass(frozen=True)
class Key:
    """Names the same call in every run of a script or test."""

    site: str  # "file:line"
    occurrence: int = 1

    @property
    def file(self) -> str:
        return relative_to_cwd(self.site).rpartition(":")[0]

    @property
    def name(self) -> str:
        """The name in reports: "test.py:12", or "test.py:12#3" for the third call from that line."""
        return relative_to_cwd(self.site) + (f"#{self.occurrence}" if self.occurrence > 1 else "")


@dataclass(frozen=True)
class CapturedCall:
    """A gradcheck or gradgradcheck call, described without its tensors."""

    key: Key
    stock_check: StockCheck
    function: str = "a function"
    inputs: str = "..."  # such as "x: float32[2, 3], stride: 2"
    size: int = 0  # elements that are checked
    dtype: str = "float64"
    device: str = "cpu"
    setting: Setting = field(default_factory=Setting)
    extras: tuple[str, ...] = ()  # arguments that ask gradcheck for something that our trials do not repeat
    kind: str = ""  # equal for calls that reach the same code from the same stack with the same options
    variant: str = ""  # equal where the shapes, numbers and strings that they reach are equal too
    notes: tuple[str, ...] = ()
    payload: Path | None = None
    unpicklable: str | None = None  # why there is no payload
    obstacle: str | None = None  # why this call cannot be diagnosed
    is_native: bool = False  # it reaches compiled code, whose state a pickle cannot carry
    identity: str = ""  # of the checked function, without its line
    masked: bool = False
    unchecked: tuple[Obligation, ...] = ()  # the parameters that it reaches and leaves out

    @property
    def modes(self) -> tuple[str, ...]:
        """The modes that its options ask for."""
        return read_modes([mode for extra in self.extras for mode in MODES_OF_OPTION.get(extra, ())])

    @property
    def proves_determinism(self) -> bool:
        """Whether its pass shows that the op repeats: it compares whole Jacobians, in double precision."""
        is_whole = self.stock_check == "gradcheck" and "fast_mode" not in self.extras
        return is_whole and not self.setting.nondet_tol and self.dtype in ("float64", "complex128")

    @property
    def why_no_copy(self) -> str:
        """Why its pickled copy was not used, as words to follow "the function"."""
        return (
            f"cannot be pickled ({self.unpicklable})"
            if self.unpicklable
            else "may act differently once pickled"
        )

    def unprobed(self, checked: Collection[str]) -> list[str]:
        """Returns its options that ask for more than `checked` lists."""
        return [name for name in self.extras if not set(MODES_OF_OPTION.get(name, [name])) <= set(checked)]


@dataclass(frozen=True)
class Ending:
    """How the user's own call ended."""

    outcome: TrialOutcome
    message: str = ""
    jacobians: str = ""  # as a mismatch prints them
    reported_as_passed: bool = False  # it failed, but the caller was told that it passed
    generators: bytes | None = None  # their state afterwards, for a run that skips the call

    @property
    def failed(self) -> bool:
        return self.outcome != "pass"

    @property
    def spoils_process(self) -> bool:
        return spoils_process(self.message.partition(":")[0], self.message)

    @classmethod
    def raised(cls, name: str, message: str) -> Ending:
        """Returns the ending of a check that raised this exception."""
        lines = message.strip().splitlines()[:_MESSAGE_LINES] or [""]
        if name != "GradcheckError":
            return cls("exception", f"{name}: {' '.join(lines)}"[:MESSAGE_LENGTH])
        result = read_stock_error(message)
        jacobians = message.strip()[:_JACOBIANS_LENGTH].strip() if result.outcome == "mismatch" else ""
        return cls(result.outcome, result.detail or "Backward is not reentrant", jacobians)


@dataclass(frozen=True)
class Script:
    """A watched script, with what the command line asks of its checks."""

    program: Program
    seed: int = 0
    keep_going: bool = False
    timeout: float = OpPlan.timeout
    max_error: float = OpPlan.max_error
    options: PlanOptions = field(default_factory=PlanOptions)

    def command(self, only: str | None) -> str:
        """Returns the command that watches the script again, for one call or for all."""
        flags = ["--only", only] if only else []
        if self.keep_going:
            flags.append("--keep-going")
        if self.seed:
            flags += ["--seed", str(self.seed)]
        if self.timeout != OpPlan.timeout:
            flags += ["--timeout", f"{self.timeout:g}"]
        flags += self.options.flags()
        if self.max_error != OpPlan.max_error:
            flags += ["--max-error", f"{self.max_error:g}"]
        return self.program.command("watch", flags)

    def adapt(self, plan: OpPlan, *, failed: bool) -> OpPlan:
        """Returns the plan with the user's options, and with the command that reproduces it."""
        plan = replace(plan, way_in="watch", timeout=self.timeout, max_error=self.max_error)
        return self.options.apply(replace(plan, reproduce=self.command(plan.name)))

    def label(self, result: OpResult, call: CapturedCall) -> OpResult:
        """Returns the result as a report may show it."""
        return without_secrets(result, self.program)


@dataclass(frozen=True)
class PytestItem:
    """A test, with what the command line and its markers ask of its checks. It adapts as `Script` does."""

    node_id: str
    selector: str  # picks the test from pytest's directory
    file: str
    options: PlanOptions  # for each of its calls
    max_error: float = OpPlan.max_error

    @property
    def function_name(self) -> str:
        return self.node_id.partition("::")[2].partition("[")[0].rpartition("::")[2]

    def identity_of(self, op: str) -> str:
        """Returns the name by which a baseline knows this op of the test."""
        # Not by the node's id, which depends on the root directory that pytest guesses from its arguments.
        return f"{self.selector}: {op}"

    def adapt(self, plan: OpPlan, *, failed: bool) -> OpPlan:
        flag = "--gradcheck-doctor" if failed else "--gradcheck-doctor-all"
        flags = self.options.flags("--gradcheck-doctor-")
        if self.max_error != OpPlan.max_error:
            flags.append(f"--gradcheck-doctor-max-error={self.max_error:g}")
        command = shell_command("pytest", flag, *flags, self.selector)
        return self.options.apply(replace(plan, way_in="pytest", reproduce=command, max_error=self.max_error))

    def label(self, result: OpResult, call: CapturedCall) -> OpResult:
        return replace(result, identity=self.identity_of(call.identity), test=self.node_id)


Origin = Script | PytestItem


@dataclass(frozen=True)
class PickledCall(OpSource):
    """A call that a worker unpickles from a file."""

    payload: Path


@dataclass(frozen=True)
class ForkedCall(OpSource):
    """A call that a worker has because it was forked from a snapshot of the user's process."""

    snapshot: Path

    @property
    def template(self) -> Path:
        return self.snapshot

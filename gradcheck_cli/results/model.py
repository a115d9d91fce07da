"""The results of a run. Field names are the JSON report's keys."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum, IntEnum
from typing import Any, Literal, Protocol

from gradcheck_cli.results.conditions import Conditions

Verdict = Literal[
    "memory",
    "nondeterminism",
    "wrong-output",
    "wrong-gradient",
    "error",
    "inconclusive",
    "precision",
    "pass",
    "skipped",
]
StockCheck = Literal["gradcheck", "gradgradcheck"]
TrialCheck = Literal["gradcheck", "gradgradcheck", "reference"]
TrialOutcome = Literal[
    "pass",
    "mismatch",
    "not-reentrant",
    "other-check",
    "exception",
    "crash",
    "timeout",
    "too-large",
    "not-run",
]
NOT_TRIED: tuple[TrialOutcome, ...] = ("too-large", "not-run")  # neither passes nor failures
Order = Literal[1, 2]  # of a derivative
ORDERS: dict[TrialCheck, Order] = {"gradcheck": 1, "reference": 1, "gradgradcheck": 2}
Params = dict[str, Any]
_SEVERAL = 3  # so that a flipped sign is news beside an error of up to two thirds
WHOLE_STEP = "whole-step"  # in `checked`, it marks a scan's result for all that is no custom op


class Judged(Protocol):
    @property
    def verdict(self) -> str: ...

    @property
    def cause(self) -> str | None: ...


def label(judged: Judged) -> str:
    """As reports, `expect` and `--fail-on` write it."""
    return f"{judged.verdict}/{judged.cause}" if judged.cause else judged.verdict


class ExitCode(IntEnum):
    OK = 0
    FAILED = 1
    USAGE = 2
    UNSETTLED = 3
    INTERRUPTED = 130


class Status(str, Enum):
    """How an obligation ended."""

    CHECKED = "checked"
    REFUSED = "refused"  # the op said clearly that it does not do this
    ALLOWED = "allowed"  # the user set it aside
    NOT_APPLICABLE = "not-applicable"  # it cannot be done here, or there is nothing to examine
    BLOCKED = "blocked"  # a finding that is reported makes it meaningless
    CURTAILED = "curtailed"  # time ran out for work that only adds to what was checked, such as more seeds
    FAILED = "failed"  # the probe gave up, or its control did not hold
    CUT = "cut"  # by the budget or an interrupt
    OUR_BUG = "our-bug"

    @property
    def forbids_pass(self) -> bool:
        return self in (Status.FAILED, Status.CUT, Status.OUR_BUG)


@dataclass(frozen=True)
class Obligation:
    """Something that a pass vouches for: an input, output, dtype, mode, explored case or probe."""

    what: str  # such as "the gradient of x"
    status: Status = Status.NOT_APPLICABLE
    why: str = ""  # a clause, for every status but CHECKED, such as "the op refuses it"


@dataclass(frozen=True)
class Size:
    """How bad a finding is, so that a baseline does not cover a much worse one. None is not measured."""

    error: float | None = None  # the worst error, relative to the right value: 2 for a flipped sign
    extent: float | None = None  # the share of the tensor's entries that are affected, up to 1

    def outgrows(self, known: Size) -> bool:
        """Whether its error or extent is several times larger, which other seeds alone would not make it."""
        pairs = (self.error, known.error), (self.extent, known.extent)
        return any(
            now is not None and before is not None and now > _SEVERAL * before for now, before in pairs
        )


@dataclass(frozen=True)
class Trial:
    """One stock gradcheck or gradgradcheck, or one comparison with the reference, whose settings are 0."""

    check: TrialCheck
    dtype: str
    eps: float
    atol: float
    rtol: float
    nondet_tol: float
    seed: int
    params: Params
    outcome: TrialOutcome
    detail: str | None = None
    passes_on_copies: bool = False  # it fails only because the op works in place


@dataclass(frozen=True)
class StepCurve:
    """How far the central difference lies from the backward at one Jacobian entry, for each step size."""

    steps: list[float]  # ascending
    errors: list[float]  # relative to the Jacobian entries around; finite, and may be 0
    eps: float | None = None  # the step of the user's own test


@dataclass(frozen=True)
class ErrorMap:
    """A grid of at most 48 x 48 cells, each holding the worst relative error among the entries it covers."""

    rows: str  # what runs down, such as "flow[..., i, :]"
    columns: str
    cells: list[list[float]]  # finite; 0 where nothing is off


@dataclass(frozen=True)
class Finding:
    verdict: Verdict
    cause: str | None
    defect: bool | None
    summary: str
    evidence: list[str] = field(default_factory=list)
    input: str | None = None
    input_index: int | None = None
    element: list[int] | None = None
    location: str | None = None
    params: Params = field(default_factory=dict)
    check: TrialCheck | None = None
    dtype: str | None = None
    seed: int | None = None
    output: int | None = None  # the worst entry's place among all output elements, flattened
    boundary: list[str] = field(default_factory=list)  # such as "fails from cols=33"
    curve: StepCurve | None = None
    input_map: ErrorMap | None = None
    jacobian_map: ErrorMap | None = None
    conditions: Conditions = field(default_factory=Conditions)
    rule: str | None = None  # a stable name for the rule broken, which `allow` can set aside
    mode: str | None = None  # the one that showed it; None is eager reverse mode
    module: str | None = None  # in a scan, the module's path in the model
    step: int | None = None  # in a scan, the optimizer step, from 1
    size: Size | None = None
    code_at: str | None = None  # "file:line" in the op's own code, where `location` is elsewhere or unknown


@dataclass(frozen=True)
class FixSettings:
    dtype: str
    eps: float
    atol: float
    rtol: float
    nondet_tol: float
    masked: bool = False


@dataclass(frozen=True)
class Tolerance:
    """Arguments of torch.testing.assert_close for one output or gradient."""

    tensor: str  # such as "output" or "gradient of x"
    rtol: float
    atol: float
    detects: float | None = None  # the smallest planted relative error that they still caught


@dataclass(frozen=True)
class Fix:
    advice: str
    settings: FixSettings | None = None
    passed: int = 0
    tried: int = 0
    detects: float | None = None
    call: str | None = None  # Python to paste; may span lines
    tolerances: list[Tolerance] = field(default_factory=list)  # for a test against the reference


@dataclass(frozen=True)
class OpResult:
    name: str
    verdict: Verdict
    cause: str | None
    defect: bool | None
    findings: list[Finding] = field(default_factory=list)  # the one that gives the verdict comes first
    trials: list[Trial] = field(default_factory=list)
    fix: Fix | None = None
    reproduce: str = ""
    expect: str | None = None
    device: str | None = None
    notes: list[str] = field(default_factory=list)
    resolution: float | None = None  # the smallest relative gradient error that the probes would have seen
    declared_at: str | None = None  # "file:line" of the op in its spec, or of the watched call
    seconds: float = 0.0
    checked: list[str] = field(default_factory=list)  # the checks that finished, such as "memory"
    allowed: list[Finding] = field(default_factory=list)  # set aside by `allow` or a baseline
    identity: str | None = None  # for an op that is named after a line: what a baseline knows it by
    unchecked: list[Obligation] = field(default_factory=list)
    test: str | None = None  # the pytest node id
    # For each gradient, the largest planted relative error with which that test still passed.
    test_misses: dict[str, float] | None = None


@dataclass(frozen=True)
class Run:
    environment: dict[str, str]  # torch, device, python, gradcheck_doctor
    ops: list[OpResult]
    interrupted: bool = False

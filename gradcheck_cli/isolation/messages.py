"""What crosses the process boundary: the vocabulary that all requests and replies share."""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Generic, Literal, TypeVar, cast

from gradcheck_cli.plans.plan import OpSource
from gradcheck_cli.results.model import Order, Params, TrialCheck
from gradcheck_cli.rounding.formats import Format
from gradcheck_cli.rounding.tolerances import exceeds_reordering, noise_bound

Reply = TypeVar("Reply")
Stage = Literal["probe", "load", "inputs", "forward", "backward"]
# What autograd's gradient can rest on, besides the forward's own derivative; see ops/conventions.py.
Convention = Literal["symmetric", "triangular", "phase", "padding", "steps", "stop-gradient"]
Batching = Literal["none", "vmap", "graph"]  # "graph" replays a CUDA graph, and falls back on vmap
# Whether some input, output or gradient is sparse. With stock's option `masked`, only stored elements move.
Sparsity = Literal["dense", "sparse", "masked"]


def spoils_process(name: str, message: str) -> bool:
    """Whether a process is unfit for more work after this exception, as it is after a GPU's error."""
    runtime = r"(cuda|hip|cudnn)[ _]?error|error \[(cuda|hip)\]|CU\w+_STATUS"
    return name == "MemoryError" or bool(
        re.search(rf"(?i){runtime}|out of memory|illegal memory access", message)
    )


class Request(Generic[Reply]):
    """Something to measure. The worker hands it to the probe whose `request` has its type."""

    may_batch: ClassVar[bool] = False  # its probe heeds `point.execution.batching`
    only_illustrates: ClassVar[bool] = False  # once time has run out it fails, and a finding does without
    # This and `leaves_worker_fit` matter only when a request gets a worker to itself.
    needs_first_call: ClassVar[bool] = True  # so it cannot take one that has called the op
    harms_only_native_code: ClassVar[bool] = False  # which may take a tensor for one of another dtype

    def without_batching(self) -> Request[Reply] | None:
        """Returns the same request by plain calls, if this one may use vmap or a CUDA graph."""
        asked: Any = self
        if not self.may_batch or asked.point.execution.batching == "none":
            return None
        return cast(Request[Reply], replace(asked, point=asked.point.unbatched()))

    def leaves_worker_fit(self, reply: Reply) -> bool:
        """Whether that worker may go on to serve other requests."""
        return False


@dataclass(frozen=True)
class Assignment:
    """The op that a worker serves."""

    source: OpSource
    device: str


@dataclass(frozen=True)
class Briefing:
    """A worker's first message."""

    assignment: Assignment
    folder: Path  # of its pulse and its output
    driver_variables: dict[str, str] | None  # if they have changed since the fork server started
    # What it does after the op's imports, while it waits for its first request:
    imports: tuple[str, ...]
    opens_gpu: bool


@dataclass(frozen=True)
class Reassign(Request[bool]):
    """Has a worker let go of its op, and take this one if it imports alike. The reply says whether it did."""

    assignment: Assignment | None


@dataclass(frozen=True)
class Wrappers:
    """What a worker puts around the op, so that it behaves as a function with a derivative."""

    pinned: bool = False  # reset every generator before each call
    shielded: bool = False  # give each forward and backward fresh copies, since the op works in place
    through_grad: bool = False  # take gradients by backward() and .grad, in place of autograd.grad
    frozen: tuple[str, ...] = ()  # inputs that are left unchecked
    conventions: tuple[Convention, ...] = ()  # hold fixed what these leave out of the gradient


@dataclass(frozen=True)
class Execution:
    """How a probe makes its many calls. This changes their cost and their risk, and not the function."""

    threaded: bool = True  # False once threads are known to make no difference: one is faster
    batching: Batching = "none"  # used where it agrees with plain calls
    short_steps: bool = False  # stay close to the inputs, since the op may die outside its domain


@dataclass(frozen=True)
class Point:
    """One set of inputs, and how to call the op on them."""

    order: Order
    dtype: str
    seed: int
    params: Params = field(default_factory=dict)
    by_reference: bool = False  # the reference vouches for the gradient, in place of finite differences
    clearance: float = 0.0  # first move the inputs this far from any kink
    sparsity: Sparsity = "dense"
    wrappers: Wrappers = Wrappers()
    execution: Execution = Execution()

    @property
    def check(self) -> TrialCheck:
        return "gradgradcheck" if self.order == 2 else "reference" if self.by_reference else "gradcheck"

    @property
    def sparse(self) -> bool:
        return self.sparsity != "dense"

    @property
    def masked(self) -> bool:
        return self.sparsity == "masked"

    def wrapped(self, **changes: Any) -> Point:
        """Returns the point with these fields of its `wrappers` changed."""
        return replace(self, wrappers=replace(self.wrappers, **changes))

    def executed(self, **changes: Any) -> Point:
        """Returns the point with these fields of its `execution` changed."""
        return replace(self, execution=replace(self.execution, **changes))

    def unbatched(self) -> Point:
        return self.executed(batching="none")

    def without_cuda_graph(self) -> Point:
        return self.executed(batching="vmap") if self.execution.batching == "graph" else self

    def with_masked(self, masked: bool) -> Point:
        return replace(self, sparsity="masked" if masked else "sparse") if self.sparse else self


@dataclass(frozen=True)
class Place:
    """An input, and perhaps one of its elements."""

    name: str
    argument: int | None
    element: list[int] | None = None

    def __str__(self) -> str:
        return f"{self.name}{self.element}" if self.element else self.name


@dataclass(frozen=True)
class ConventionUse:
    """A line of the op that relies on a convention."""

    kind: Convention
    operator: str  # such as "cholesky" or "detach"
    location: str | None


@dataclass(frozen=True)
class Spread:
    """The largest difference between results that ought to be equal."""

    size: float
    magnitude: float  # of the numbers that the result is made from
    format: Format
    stage: Literal["forward", "backward"]
    place: Place | None = None  # the input whose gradient differs
    noise: float = 0.0  # how far the result moves when only its rounding changes

    @property
    def relative(self) -> float:
        return self.size / self.magnitude if self.magnitude else float("inf")

    @property
    def beyond_noise(self) -> float:
        """The relative size, or 0 if noise explains it."""
        return self.relative if self.size > noise_bound(self.noise) else 0.0

    @property
    def is_gross(self) -> bool:
        return exceeds_reordering(self.relative, self.format)


@dataclass(frozen=True)
class Failure:
    """A request that ended without its reply.

    `signal` is a fatal signal that the process raised itself. `killed` is one from outside, on every try.
    """

    kind: Literal["exception", "signal", "exit", "timeout", "killed"]
    stage: Stage
    message: str
    name: str = ""  # of the exception's class, or of the signal
    location: str | None = None  # innermost Python frame outside torch and this tool
    output: str = ""  # the end of what the worker printed
    journal: tuple[Any, ...] = ()  # what the probe passed to `WorkerState.record` before it ended

    @property
    def spoils_worker(self) -> bool:
        return self.kind != "exception" or spoils_process(self.name, self.message)

    @property
    def is_ours(self) -> bool:
        """Whether our own code raised it: between calls of the op, or for want of something in torch."""
        return self.kind == "exception" and (self.stage == "probe" or self.name == "TorchChanged")


@dataclass(frozen=True)
class JournalLine:
    """A line of a request's journal, on its way to the session."""

    value: Any


@dataclass(frozen=True)
class Machine:
    torch: str
    gpus: tuple[str, ...]
    gpu_bytes: int  # of the smallest
    exclusive: frozenset[int] = frozenset()  # the GPUs that only one process at a time can open


@dataclass(frozen=True)
class DescribeMachine(Request[Machine]):
    with_gpus: bool = True  # listing them starts CUDA

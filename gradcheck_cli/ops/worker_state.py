"""What every probe works with: the op at a point, called so that the session can watch."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from gradcheck_cli.isolation.messages import Assignment, Failure, Point, spoils_process
from gradcheck_cli.isolation.pulse import Pulse
from gradcheck_cli.ops.accumulating import through_grad
from gradcheck_cli.ops.autotune import ForcedConfigs, keep_config_in_float64
from gradcheck_cli.ops.conventions import within_conventions
from gradcheck_cli.ops.flat_op import FlatOp, OpFactory
from gradcheck_cli.ops.generators import Pins
from gradcheck_cli.ops.load import open_source
from gradcheck_cli.ops.shield import shielded, writable_copies
from gradcheck_cli.ops.under_test import OpUnderTest, second_order
from gradcheck_cli.ops.variations import with_frozen, with_values_of
from gradcheck_cli.plans.cases import Case
from gradcheck_cli.system.frames import user_frame
from gradcheck_cli.torch_internals import keep_compiling

_MESSAGE_LENGTH = 4000
_MOST_IDLE_BYTES = 2**30


class WorkerState:
    """The op that a worker serves, and what it keeps from one request to the next."""

    def __init__(
        self,
        assignment: Assignment,
        pulse: Pulse | None = None,
        record: Callable[[Any], None] = lambda value: None,
        factory: OpFactory | None = None,
    ) -> None:
        """`record` hands a value to the session at once, so that it outlives a crash."""
        self.assignment = assignment
        self.device = torch.device(assignment.device)
        self.pulse = pulse or Pulse()
        self.record = record
        self.configs = ForcedConfigs()
        self.kept: dict[str, Any] = {}  # what one request leaves for the next
        self.threads = torch.get_num_threads()
        self.imports_unshared = False  # the op imports modules, and each of its workers must do so anew
        self.late_imports: list[str] = []  # the modules that it imports only as it runs
        self.family = b""  # of the ops that import alike, which it may go on to serve
        self._factory = factory
        self._loads_op = factory is None  # or else this is the caller's process, whose settings are theirs

    def factory(self) -> OpFactory:
        """Returns what makes the op, which is loaded when it is first needed."""
        if self._factory is None:
            self.pulse.enter("load")
            if self.device.type == "cuda" and self.device.index is not None:
                torch.cuda.set_device(self.device)
            self._factory = open_source(self.assignment.source)
        return self._factory

    def flat_op(self, point: Point) -> FlatOp:
        """Returns the op itself, whichever order the point names."""
        factory = self.factory()
        torch.set_num_threads(self.threads if point.execution.threaded else 1)
        self.pulse.enter("inputs")
        flat = factory(point.dtype, self.assignment.device, point.params, point.seed).made_dense()
        case = Case.among(point.params)
        pairs = enumerate(zip(flat.tensors, flat.slots, strict=True))
        arguments = {at for at, (tensor, slot) in pairs if tensor.requires_grad and slot.argument is not None}
        flat = with_frozen(with_values_of(case, flat), point.wrappers.frozen)
        self.pulse.enter("probe")
        self.configs.force(None)
        if self._loads_op:
            keep_compiling()
            keep_config_in_float64()
        self.configs.force(case.subject if case and case.kind == "config" else None)
        # Pins first, so that a forward which the shield repeats draws the same numbers.
        flat = self.pin(flat, point.seed) if point.wrappers.pinned else flat
        flat = within_conventions(flat, point.wrappers.conventions) if point.wrappers.conventions else flat
        flat = through_grad(flat, arguments) if point.wrappers.through_grad else flat
        return replace(flat, call=shielded(flat.call)) if point.wrappers.shielded else flat

    def pin(self, flat: FlatOp, seed: int) -> FlatOp:
        """Returns the op and its reference, made to draw the same random numbers in every call."""
        op = OpUnderTest(flat, self.pulse)
        pinned = Pins(lambda: op.forward(writable_copies(op.fresh_tensors())), seed).held()
        return replace(flat, call=pinned(flat.call), reference=flat.reference and pinned(flat.reference))

    def op_at(self, point: Point, flat: FlatOp | None = None) -> OpUnderTest:
        """Returns the function whose first derivative is the op's derivative of the point's order."""
        first = OpUnderTest(flat or self.flat_op(point), self.pulse)
        return first if point.order == 1 else second_order(first, point.seed)

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def let_go(self) -> None:
        """Forgets the op, and gives back the GPU's memory."""
        self._factory = None
        self.kept.clear()
        self.configs.force(None)
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()

    def release_cache(self) -> None:
        """Other workers share the GPU, so an idle one keeps little of it."""
        if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > _MOST_IDLE_BYTES:
            with contextlib.suppress(RuntimeError):  # a kernel's late fault shows in the next request
                torch.cuda.empty_cache()

    def failure(self, error: BaseException) -> Failure:
        """Returns the exception as plain data, placed at the stage and the user's line that raised it."""
        frames = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
        message = f"sys.exit({error.code!r})" if isinstance(error, SystemExit) else str(error)
        failure = Failure(
            "exception",
            self.pulse.stage,
            message.strip()[:_MESSAGE_LENGTH],
            type(error).__name__,
            user_frame(reversed(frames)),
            output="".join(traceback.format_exception(error))[-_MESSAGE_LENGTH:],
        )
        self.pulse.enter("probe")
        return failure

    def survivable(self, error: BaseException) -> Failure:
        """Returns the failure, for a probe that carries on. One that spoils the worker is raised again."""
        if spoils_process(type(error).__name__, str(error)):
            raise error
        return self.failure(error)

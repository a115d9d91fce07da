"""Follows the script's backward calls and updates, and keeps a record of the first step and of a late one."""

from __future__ import annotations

import math
import sys
import traceback
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradcheck_cli.ops.generators import torch_states
from gradcheck_cli.ops.under_test import graph_nodes
from gradcheck_cli.results.model import Status
from gradcheck_cli.scan.live.context import ScanContext
from gradcheck_cli.scan.live.values import is_finite
from gradcheck_cli.scan.step.accumulation import Accumulation, BackwardCall, GradHistory
from gradcheck_cli.scan.step.flow import GradientCut, find_cuts
from gradcheck_cli.scan.step.records import Loss, NoReplay, StepRecord, Trained, sources_of
from gradcheck_cli.scan.step.tape import StepTape, on_host
from gradcheck_cli.tape.entries import mapped, tensors_in
from gradcheck_cli.torch_internals import distributed, graph, pytree

_MANY_WEIGHTS = 2**26
_MOST_RETURNED = 4  # calls of autograd.grad in one step, each of which is examined by itself
BY_HAND = 0  # stands for the optimizer of a script that has none

_Gradients = dict[GradHistory, Tensor | None]


class StepRecorder:
    def __init__(self, scan: ScanContext) -> None:
        self._scan = scan
        self.accumulation = Accumulation(scan)
        self.tape = StepTape(scan, lambda tensor: id(tensor) in self.accumulation.histories)
        self.records: dict[int, list[list[StepRecord]]] = {}  # by optimizer: those of two updates
        self.obstacles: dict[int, str] = {}  # why an optimizer's latest update was not recorded
        self.cuts: dict[GradHistory, GradientCut] = {}
        self._optimizers: list[weakref.ref[Optimizer]] = []
        self._gradients: _Gradients = {}  # as the latest backward left them
        self._returned: list[tuple[BackwardCall, _Gradients]] = []  # by autograd.grad, in this step
        self._taken_early: _Gradients = {}  # by optimizers that run inside the backward
        self._twins: dict[int, Tensor] = {}  # what FSDP gives the forward, by its parameter's id
        self._is_step_over = False
        self._was_idle: bool | None = None  # the tape, before the update that is running

    def add_optimizer(self, optimizer: Optimizer) -> None:
        self._optimizers.append(weakref.ref(optimizer))
        if not self._scan.journal.backwards:
            self.tape.clear()  # of the model's making

    def _living(self) -> list[Optimizer]:
        return [optimizer for reference in self._optimizers if (optimizer := reference())]

    def _histories_of(self, optimizer: Optimizer) -> list[GradHistory]:
        return [self.accumulation.of(each) for group in optimizer.param_groups for each in group["params"]]

    # Backward calls

    def before_backward(
        self, roots: Sequence[Tensor], cotangents: Sequence[Any], *, adds: bool
    ) -> BackwardCall:
        """`adds` says whether it adds to `.grad`."""
        accumulation, tape = self.accumulation, self.tape
        self._scan.sites.keep_models()
        if self._is_step_over:
            accumulation.end_step()
            self._is_step_over, self._returned = False, []
        nodes: Iterable[Any] = graph_nodes(roots)
        leaves = [node.variable for node in nodes if graph.is_leaf(node)]
        is_by_hand = not self._scan.journal.has_optimizer
        if is_by_hand:  # a new input in each step must not pile up
            accumulation.histories = {id(leaf): accumulation.of(leaf) for leaf in leaves}
        for optimizer in self._living():
            self._histories_of(optimizer)  # which begins those that are new
        if adds and (moved := accumulation.before_backward()) and is_by_hand:
            accumulation.update(BY_HAND, moved)
            accumulation.end_step()
        callers = [(frame.f_code, line) for frame, line in traceback.walk_stack(sys._getframe())]
        inputs = [leaf for leaf in leaves if id(leaf) not in accumulation.histories]
        made = BackwardCall(self._scan.sites.here(), callers, inputs)
        for earlier in tape.input_gradients.behind(roots):
            earlier.feeds_a_loss = True
        if tape.is_listening and all(isinstance(each, Tensor) for each in (*roots, *cotangents)):
            made.losses = [
                Loss(value, len(tape.calls), on_host(root), on_host(cotangent))
                for value, root, cotangent in zip(tape.roots_of(roots), roots, cotangents, strict=True)
            ]
        return made

    def after_backward(
        self, made: BackwardCall, inputs: Sequence[Any], returned: Sequence[Any] | None
    ) -> None:
        """`returned` is what `autograd.grad` gave."""
        histories = self.accumulation.histories
        filled, made.inputs = [leaf.grad for leaf in made.inputs if leaf.grad is not None], ()
        if returned is not None:
            pairs = zip(map(histories.get, map(id, inputs)), returned, strict=True)
            if made.losses and (gradients := {history: _kept(g) for history, g in pairs if history}):
                self._returned.append((made, gradients))
        elif self._taken_early:
            self._returned, self._taken_early = [(made, self._taken_early)], {}
        else:
            self.accumulation.after_backward(made, inputs)
            if made.losses:
                self.tape.input_gradients.mark(filled, {made})
                self._gradients = {history: _kept(history.parameter.grad) for history in histories.values()}
            elif self.tape.input_gradients.are_read or not any(self.records.values()):
                made.may_serve_inputs = bool(filled)

    def around_func_grad(self, argnums: Any, has_aux: bool, function: Any, args: Any, kwargs: Any) -> Any:
        """Returns what notes the results of a `torch.func.grad` that is about to run, as a step."""
        if not self.tape.is_listening:
            return None
        chosen, given = [argnums] if isinstance(argnums, int) else argnums, list(args)
        for at in chosen:
            given[at] = mapped(args[at], Tensor, lambda tensor: tensor.detach().requires_grad_())
        leaves, states = tensors_in([given[at] for at in chosen]), torch_states()
        loss_of = (lambda *args, **kwargs: function(*args, **kwargs)[0]) if has_aux else function

        def note(gradients: Any, results: Any) -> None:
            result = results[0] if has_aux else results
            value = self.tape.add_function(loss_of, tuple(given), kwargs, result, states)
            loss = Loss(value, len(self.tape.calls), on_host(result), torch.ones_like(result))
            made = BackwardCall(self._scan.sites.here(), losses=[loss])
            pairs = zip(leaves, pytree().tree_leaves(gradients), strict=True)
            self._returned = [(made, {GradHistory(leaf): _kept(gradient) for leaf, gradient in pairs})]

        return note

    # Updates

    def update_in_backward(self, optimizer: Optimizer) -> None:
        """Takes the gradients that an optimizer is about to use and empty from a hook."""
        for history in self._histories_of(optimizer) if self.tape.is_listening else ():
            self._taken_early[history] = _kept(history.parameter.grad)

    def before_update(self, optimizer: Optimizer, *, has_closure: bool) -> None:
        if not has_closure:  # which makes the forward and the backward
            self._was_idle, self.tape.is_idle = self.tape.is_idle, True
            self.accumulation.before_update(id(optimizer), self._histories_of(optimizer))

    def update(self, optimizer: Optimizer | None) -> None:
        """Takes an optimizer's step, or with None a backward call that stands for one."""
        key, tape = id(optimizer) if optimizer else BY_HAND, self.tape
        if self._was_idle is not None:
            tape.is_idle, self._was_idle = self._was_idle, None
        histories = self._histories_of(optimizer) if optimizer else list(self.accumulation.histories.values())
        if optimizer:
            self.accumulation.update(key, histories)
        self.records.setdefault(key, [])
        try:
            self.records[key][1:] = [self._record(key, [e for e in histories if e.parameter.requires_grad])]
        except NoReplay as error:
            self.obstacles[key] = tape.gave_up or str(error)

    def _record(self, key: int, histories: list[GradHistory]) -> list[StepRecord]:
        """Returns a record for each group of parameters whose gradients hold the same backward calls."""
        groups: dict[tuple[BackwardCall, ...], _Gradients] = {}
        for history in histories:
            if history.passes and not history.is_edited:
                groups.setdefault(tuple(history.passes), {})[history] = self._gradients.get(history)
        groups = groups or {(made,): gradients for made, gradients in self._returned[:_MOST_RETURNED]}
        if key == BY_HAND:
            self._returned = []
        if any(distributed.is_sharded(each.parameter) for each in histories) and distributed.has_fsdp():
            self._twins = self._twins or distributed.gathered_twins()
        if any(history.is_edited for history in histories):
            self.obstacles[key] = "the script writes to .grad itself, as it must for copies of the weights"
            what = "gradients that the script edits between its backward calls"
            self._scan.journal.leave_out(what, Status.ALLOWED, "the script may mean to")
        if not groups or not all(each.losses for passes in groups for each in passes):
            raise NoReplay(
                self.obstacles.get(key, "its backward could not be recorded, as in another thread")
            )
        records = [self._of_group(key, passes, gradients) for passes, gradients in groups.items()]
        starved = {self._read_as(each): each for each in histories if not each.steps_with_gradient}
        if starved and key != BY_HAND:
            losses = [loss for record in records for loss in record.losses]
            self.cuts.update(find_cuts(self.tape, losses, starved))
        return records

    def _read_as(self, history: GradHistory) -> int:
        """Returns the id of the leaf that the forward gets for this parameter."""
        return id(self._twins.get(id(history.parameter), history.parameter))

    def _of_group(self, key: int, passes: Sequence[BackwardCall], gradients: _Gradients) -> StepRecord:
        losses = [loss for each in passes for loss in each.losses or ()]
        sources = sources_of(losses)
        # A scaler's overflow. A size that was measured at the backward saves reading a large gradient again.
        unsure = (g for history, g in gradients.items() if not (history.passes and history.size < math.inf))
        if not distributed.is_distributed() and not all(map(is_finite, unsure)):
            raise NoReplay("its gradients were not finite")
        trained = {
            self._read_as(each): Trained(each.parameter, g, each.norms) for each, g in gradients.items()
        }
        owners = {value: trained[id(value.leaf)] for value in sources if id(value.leaf) in trained}
        hooks = dict(self.tape.hooks)
        for value, each in owners.items():
            each.numbers = value.saved
            if origin := self.tape.hooks_on_leaves.get(id(each.parameter)):
                hooks[value] = origin
        for each in trained.values() if distributed.is_distributed() else ():
            each.applied = _kept(each.parameter.grad) if key != BY_HAND else each.gradient
        return StepRecord(self._scan.step, passes[-1].origin, losses, list(trained.values()), owners, hooks)

    def end_step(self, *, may_stop: bool) -> None:
        """Readies the tape for the step that follows. Inside a backward call it cannot be taken off."""
        scan, tape, optimizers = self._scan, self.tape, self._living()
        if not self.records.keys() - {BY_HAND} and self.records.get(BY_HAND):
            optimizers = []  # if it has any, they run inside the backward
        is_owed = any(not self.records.get(key) for key in [*map(id, optimizers)] or [BY_HAND])
        # One forward may serve each optimizer in turn.
        ahead = range(scan.step, scan.step + max(1, len(optimizers)))
        # The steps in between serve only a script that ends early, and a large one takes seconds to copy.
        weights = sum(each.parameter.numel() for each in self.accumulation.histories.values())
        is_due = scan.last_step in ahead if weights > _MANY_WEIGHTS else any(map(scan.samples, ahead))
        is_wanted = (is_owed or is_due) and scan.step <= scan.last_step
        if not is_wanted or len(optimizers) < 2 or tape.gave_up:
            tape.clear()
        tape.end_step()
        self._is_step_over = scan.journal.has_optimizer
        tape.is_idle = not is_wanted
        if may_stop:
            (tape.start if is_wanted else tape.stop)()


def _kept(gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else on_host(gradient)

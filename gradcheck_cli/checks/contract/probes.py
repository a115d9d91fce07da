"""Makes calls that autograd treats as equivalent, and measures how their results differ."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from gradcheck_cli.checks.contract.data import (
    Accumulated,
    AccumulateTwice,
    CheckContract,
    Rule,
    RuleTrial,
    large_factor,
)
from gradcheck_cli.isolation.messages import Spread
from gradcheck_cli.numerics.calls import CallResults, CallRunner, attempt, worst
from gradcheck_cli.numerics.cancellation import cancelled_terms
from gradcheck_cli.numerics.closeness import difference_between
from gradcheck_cli.numerics.rerounding import backward_rounding, nudged
from gradcheck_cli.ops.cotangents import Unused, sliced, stride_zero, transposed
from gradcheck_cli.ops.generators import DrawsInIndexOrder
from gradcheck_cli.ops.reach import Reach
from gradcheck_cli.ops.sparse import as_dense
from gradcheck_cli.ops.tensors import OTHER_DRAW, all_finite, copies_of, largest, random_signed, signed_like
from gradcheck_cli.ops.worker_state import WorkerState
from gradcheck_cli.rounding.formats import FLOAT32
from gradcheck_cli.rounding.tolerances import FEW_ULPS, NEGLIGIBLE

_CHANGE_THE_FORWARD: tuple[Rule, ...] = ("input-layout", "drawn-layout", "frozen", "thread")
_Calls = tuple[CallResults, CallResults]  # two that ought to agree
_MOST_SUBSETS = 6  # inputs that are frozen in turn
_OFF_TIES = 1e-3  # relative; far more than another layout's rounding moves a value


def _dense(tensor: Tensor) -> Tensor:
    return tensor.contiguous()


def _is_finite(results: Sequence[Tensor | None]) -> bool:
    return all(result is None or all_finite(result) for result in results)


def _scaled(call: CallResults, factor: float) -> CallResults:
    return CallResults(
        call.outputs, [None if gradient is None else gradient * factor for gradient in call.gradients]
    )


class _Contract:
    def __init__(self, worker: WorkerState, request: CheckContract) -> None:
        self.worker, self.point = worker, request.point
        self.runner = runner = CallRunner(worker.op_at(request.point), request.point.seed)
        self.op, self.u = runner.op, runner.cotangents
        self.tensors = self._off_ties()
        self._weighed: set[int] = set()
        self.base = runner.call(copies_of(self.tensors))
        self.is_finite = request.point.order == 1 and _is_finite(self.base.gradients)
        sizes = (largest(self.tensors[index].detach()) for index in self.op.checked)
        underflow = runner.format.smallest * max(1.0, *sizes)
        self.noise = [
            max(underflow, each.size) for each in backward_rounding(self.base.results, self._rerounded)
        ]

    def _rerounded(self, factor: float) -> list[Tensor | None]:
        """Returns the base call's results times a factor, from inputs that have moved by a rounding."""
        tensors = nudged(self.tensors, 2 * self.runner.format.eps, OTHER_DRAW)
        call = attempt(lambda: self.runner.call(tensors, [u * factor for u in self.u]))
        # Moving may leave the op's domain, as for an input that must be exactly symmetric.
        call = call or self.with_cotangents([u * factor for u in self.u])
        return [*(output * factor for output in call.outputs), *call.gradients]

    def _off_ties(self) -> list[Tensor]:
        """Returns inputs with no ties, which another layout may break another way and be just as right."""
        tensors = nudged(
            self.op.flat.tensors, max(_OFF_TIES, FEW_ULPS * self.runner.format.eps), self.point.seed
        )
        try:
            if _is_finite(self.runner.call(copies_of(tensors)).results):
                return tensors
        except Exception as error:
            self.worker.survivable(error)
        return self.op.fresh_tensors()

    def compare(self, rule: Rule, circumstance: str, calls: Callable[[], _Calls]) -> RuleTrial:
        """Makes two calls that the rule says are equivalent, and returns their worst difference."""
        self.worker.record(circumstance)
        try:
            spreads = self.runner.spreads(*calls())
            self.worker.synchronize()
        except Exception as error:
            return RuleTrial(rule, circumstance, failure=self.worker.survivable(error))
        first = 0 if rule in _CHANGE_THE_FORWARD else len(self.base.outputs)
        # A large cotangent may overflow. A zero one gives zero wherever another gives a number.
        strict = rule in (*_CHANGE_THE_FORWARD, "cotangent-layout") or (rule == "zero" and self.is_finite)
        noted = (
            replace(spread, noise=self.noise_in(position, spread))
            for position, spread in enumerate(spreads)
            if spread and position >= first and (strict or spread.size < torch.inf)
        )
        return RuleTrial(rule, circumstance, worst(noted))

    def noise_in(self, position: int, spread: Spread) -> float:
        """Returns a result's noise. Pure rounding can repeat by chance, so its terms set a floor."""
        if spread.beyond_noise > spread.format.allowance and position not in self._weighed:
            self._weighed.add(position)
            try:
                terms = cancelled_terms(self.runner, position)
                self.noise[position] = max(self.noise[position], FEW_ULPS * spread.format.eps * terms)
            except Exception as error:
                self.worker.survivable(error)
        return self.noise[position]

    def with_cotangents(self, cotangents: Sequence[Tensor]) -> CallResults:
        return self.runner.call(copies_of(self.tensors), cotangents)

    def linearity(self) -> Iterator[RuleTrial]:
        def scaled_by(factor: float) -> Callable[[], _Calls]:
            def calls() -> _Calls:
                call = self.with_cotangents([u * factor for u in self.u])
                return (self.base, _scaled(call, 1 / factor)) if factor else (_scaled(self.base, 0.0), call)

            return calls

        def split() -> _Calls:
            masks = [random_signed(u, OTHER_DRAW) > 0 for u in self.u]
            halves = [
                self.with_cotangents([u * (mask == side) for u, mask in zip(self.u, masks, strict=True)])
                for side in (True, False)
            ]
            pairs = zip(halves[0].gradients, halves[1].gradients, strict=True)
            return self.base, CallResults(
                halves[0].outputs, [None if a is None or b is None else a + b for a, b in pairs]
            )

        large = large_factor(self.runner.format)
        yield self.compare("zero", "grad_output was zero.", scaled_by(0.0))
        yield self.compare("sign", "grad_output was negated.", scaled_by(-1.0))
        yield self.compare("scale", f"grad_output was {large:g} times larger.", scaled_by(large))
        found = self.compare("sum", "grad_output was split into two parts.", split)
        if spread := found.spread:
            # A tiny term that a large one absorbs, as in a saturated softmax, survives without it.
            absorbed = self.runner.format.eps * max(map(largest, self.base.outputs)) * NEGLIGIBLE
            found = replace(found, spread=replace(spread, noise=max(spread.noise, absorbed)))
        yield found

    def layouts(self) -> Iterator[RuleTrial]:
        def cotangents_as(layout: Callable[[Tensor], Tensor]) -> _Calls:
            laid = [layout(u.clone()) for u in self.u]
            dense = [u.clone(memory_format=torch.contiguous_format) for u in laid]
            return self.with_cotangents(dense), self.with_cotangents(laid)

        def input_as(layout: Callable[[Tensor], Tensor], index: int) -> _Calls:
            tensors = copies_of(self.tensors)
            tensors[index] = (
                layout(tensors[index].detach()).detach().requires_grad_(tensors[index].requires_grad)
            )
            return self.base, self.runner.call(tensors)

        names = {
            stride_zero: "expanded from one number, as after .sum().backward()",
            transposed: "transposed",
            sliced: "a strided slice",
        }
        for layout, name in names.items():
            yield self.compare("cotangent-layout", f"grad_output was {name}.", partial(cotangents_as, layout))
        if self.point.wrappers.pinned:
            return  # random numbers are drawn in memory order
        slots = self.op.flat.slots
        # A module lays out its own parameters.
        passed = [
            i
            for i, tensor in enumerate(self.tensors)
            if slots[i].argument is not None and tensor.layout == torch.strided and tensor.numel() > 1
        ]
        for index in passed[:_MOST_SUBSETS]:
            layouts = (transposed, sliced)[self.tensors[index].dim() < 2 :]
            drawn_dense = self.tensors[index].is_contiguous()
            for layout in layouts if drawn_dense else (_dense,):
                found = self.compare(
                    "input-layout" if drawn_dense else "drawn-layout",
                    f"{slots[index].name} was {names.get(layout, 'made contiguous')}.",
                    partial(input_as, layout, index),
                )
                if found.spread and found.spread.is_gross:
                    found = self.with_equal_draws(found, partial(input_as, layout, index))
                if spread := found.spread:
                    # Vector and scalar loops round differently, which shows where terms cancel.
                    rounding = min(FLOAT32.eps, spread.format.eps) * NEGLIGIBLE
                    noise = max(spread.noise, rounding * min(1.0, largest(self.tensors[index].detach())))
                    found = replace(found, spread=replace(spread, place=slots[index].place, noise=noise))
                yield replace(found, relaid=slots[index].place)

    def with_equal_draws(self, found: RuleTrial, calls: Callable[[], _Calls]) -> RuleTrial:
        """Repeats a comparison of layouts, since an op that seeds itself draws another mask in each."""
        draws = DrawsInIndexOrder()

        def again() -> _Calls:
            with draws.held():
                return self.runner.call(copies_of(self.tensors)), calls()[1]

        control = self.compare(found.rule, found.circumstance, again)
        return control if draws.has_reordered and not control.failure else found

    def frozen(self) -> Iterator[RuleTrial]:
        checked, slots = self.op.checked, self.op.flat.slots

        def without(frozen: Sequence[int]) -> _Calls:
            tensors = copies_of(self.tensors)
            for index in frozen:
                tensors[index].requires_grad_(False)
            return self.base, self.runner.call(tensors)

        for index in checked[:_MOST_SUBSETS] if len(checked) > 1 else ():
            yield self.compare(
                "frozen", f"{slots[index].name} did not require grad.", partial(without, [index])
            )
            if len(checked) > 2:
                rest = [other for other in checked if other != index]
                yield self.compare(
                    "frozen", f"Only {slots[index].name} required grad.", partial(without, rest)
                )

    def undefined(self) -> RuleTrial:
        """Sends None, as autograd does for an unused output. Stock only tries that once all else passes."""

        def calls() -> _Calls:
            tensors = copies_of(self.tensors)
            outputs = [Unused.apply(output) for output in self.runner.forward(tensors)]
            gradients = self.runner.backward(outputs, tensors)
            return _scaled(self.base, 0.0), CallResults(self.base.outputs, gradients)

        return self.compare("undefined", "grad_output was None.", calls)

    def threads(self) -> Iterator[RuleTrial]:
        """Runs the backward in both threads. The engine uses one, which would hide thread-local state."""

        def calls() -> _Calls:
            with torch.autograd.set_multithreading_enabled(False):
                return self.runner.call(copies_of(self.tensors)), self.base

        if self.worker.device.type != "cpu":
            circumstance = "Autograd ran the backward in the device's own thread, and then in the forward's."
            yield self.compare("thread", circumstance, calls)


def check_contract(worker: WorkerState, request: CheckContract) -> tuple[RuleTrial, ...]:
    contract = _Contract(worker, request)
    comparisons = (
        *contract.linearity(),
        contract.undefined(),
        *contract.threads(),
        *contract.frozen(),
        *contract.layouts(),
    )
    noted = [each for each in comparisons if each.spread or each.failure]
    if any(each.rule.endswith("layout") and each.spread and each.spread.is_gross for each in noted):
        reach = Reach(contract.op.flat.call)
        in_kernel = reach.is_native or any(kind.__module__.startswith("triton.") for kind in reach.kinds)
        noted = [replace(each, in_kernel=in_kernel) for each in noted]
    return tuple(noted)


def accumulate_twice(worker: WorkerState, request: AccumulateTwice) -> tuple[Accumulated, ...]:
    """Makes two passes with no zero_grad between them, as gradient accumulation and shared weights do."""
    op = worker.op_at(request.point.wrapped(through_grad=False, shielded=False))

    def one_pass(earlier: dict[int, Tensor]) -> dict[int, Tensor]:
        tensors = op.fresh_tensors()
        for at, held in earlier.items():
            tensors[at].grad = held.clone()
        outputs = [output for output in op.forward(tensors) if output.requires_grad]
        worker.pulse.enter("backward")
        torch.autograd.backward(outputs, signed_like(outputs, request.point.seed))
        worker.pulse.enter("probe")
        return {at: gradient for at in op.checked if (gradient := tensors[at].grad) is not None}

    once = one_pass({})
    twice = one_pass(once)
    return tuple(
        Accumulated(
            op.flat.slots[at].place, difference_between(2 * as_dense(once[at]), as_dense(twice[at])).relative
        )
        for at in once
        if at in twice
    )


PROBES = (check_contract, accumulate_twice)

"""Makes calls that autograd treats as equivalent, and measures how their results differ."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial

import torch
from torch import Tensor

from gradcheck_cli.checks.contract.data import AccumulateTwice, CheckContract, Rule, RuleTrial, large_factor
from gradcheck_cli.checks.contract.judge import diagnose_accumulation
from gradcheck_cli.isolation.messages import Point, Spread
from gradcheck_cli.numerics.calls import CallResults, CallRunner, attempt, worst
from gradcheck_cli.numerics.cancellation import cancelled_terms
from gradcheck_cli.numerics.closeness import difference_between
from gradcheck_cli.numerics.rerounding import backward_rounding, nudged
from gradcheck_cli.ops.cotangents import Unused, sliced, stride_zero, transposed
from gradcheck_cli.ops.generators import DrawsInIndexOrder
from gradcheck_cli.ops.reach import Reach
from gradcheck_cli.ops.sparse import as_dense
from gradcheck_cli.ops.tensors import (
    OTHER_DRAW,
    all_finite,
    as_real,
    copies_of,
    largest,
    random_signed,
    signed_like,
)
from gradcheck_cli.ops.worker_state import WorkerState
from gradcheck_cli.results.model import Finding
from gradcheck_cli.rounding.formats import FLOAT32
from gradcheck_cli.rounding.tolerances import FEW_ULPS, NEGLIGIBLE

_CHANGE_THE_FORWARD: tuple[Rule, ...] = ("input-layout", "drawn-layout", "frozen", "thread")
_Calls = tuple[CallResults, CallResults]  # two that ought to agree
_Layout = Callable[[Tensor], Tensor]
_MOST_SINGLED_OUT = 6  # inputs that are frozen, or laid out anew, in turn
_OFF_TIES = 1e-3  # relative; far more than another layout's rounding moves a value
_LAYOUTS: dict[_Layout, str] = {
    stride_zero: "expanded from one number, as after .sum().backward()",
    transposed: "transposed",
    sliced: "a strided slice",
}


def _is_finite(results: Sequence[Tensor | None]) -> bool:
    return all(result is None or all_finite(result) for result in results)


def _size(tensor: Tensor) -> float:
    """Returns the largest magnitude, also of a mask or in float8, for which torch has few operators."""
    return largest(as_real(tensor.detach()).double())


def _scaled(call: CallResults, factor: float) -> CallResults:
    return CallResults(call.outputs, [None if each is None else each * factor for each in call.gradients])


class _Contract:
    """Makes one ordinary call, `base`, and compares unusual ones with it."""

    def __init__(self, worker: WorkerState, point: Point) -> None:
        self.worker, self.point = worker, point
        self.runner = runner = CallRunner(worker.op_at(point), point.seed)
        self.op, self.cotangents = runner.op, runner.cotangents
        # Another layout may break a tie another way, and be just as right.
        off_ties = nudged(self.op.flat.tensors, max(_OFF_TIES, FEW_ULPS * runner.format.eps), point.seed)
        in_domain = attempt(lambda: _is_finite(runner.call(copies_of(off_ties)).results))
        self.tensors = off_ties if in_domain else self.op.fresh_tensors()
        self.base = self.call()
        self.is_finite = point.order == 1 and _is_finite(self.base.gradients)
        sizes = (_size(self.tensors[index]) for index in self.op.checked)
        underflow = runner.format.smallest * max(1.0, *sizes)
        rounding = backward_rounding(self.base.results, self._rerounded)
        self.noise = [max(underflow, each.size) for each in rounding]
        self.cancelled_terms = cache(lambda position: attempt(lambda: cancelled_terms(runner, position)))

    def call(self, cotangents: Sequence[Tensor] | None = None) -> CallResults:
        return self.runner.call(copies_of(self.tensors), cotangents)

    def _rerounded(self, factor: float) -> list[Tensor | None]:
        """Returns the base call's results times a factor, from inputs that have moved by a rounding."""
        tensors = nudged(self.tensors, 2 * self.runner.format.eps, OTHER_DRAW)
        call = attempt(lambda: self.runner.call(tensors, [u * factor for u in self.cotangents]))
        # Moving may leave the op's domain, as for an input that must be exactly symmetric.
        call = call or self.call([u * factor for u in self.cotangents])
        return [*(output * factor for output in call.outputs), *call.gradients]

    def _noise_in(self, position: int, spread: Spread) -> float:
        """Returns a result's noise. Pure rounding can repeat by chance, so its terms set a floor."""
        terms = self.cancelled_terms(position) if spread.relative > spread.format.allowance else None
        return max(self.noise[position], FEW_ULPS * spread.format.eps * (terms or 0.0))

    def compare(
        self, rule: Rule, circumstance: str, calls: Callable[[], _Calls], least_noise: float = 0.0
    ) -> RuleTrial:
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
            replace(spread, noise=max(least_noise, self._noise_in(position, spread)))
            for position, spread in enumerate(spreads)
            if spread and position >= first and (strict or spread.size < torch.inf)
        )
        return RuleTrial(rule, circumstance, worst(noted))

    def cotangent_values(self) -> Iterator[RuleTrial]:
        """Tries whether the backward is linear, and takes None, as autograd sends for an unused output."""
        zero, large = _scaled(self.base, 0.0), large_factor(self.runner.format)

        def scaled_by(factor: float) -> _Calls:
            call = self.call([u * factor for u in self.cotangents])
            return (self.base, _scaled(call, 1 / factor)) if factor else (zero, call)

        def split() -> _Calls:
            one = self.call([u * (random_signed(u, OTHER_DRAW) > 0) for u in self.cotangents])
            other = self.call([u * (random_signed(u, OTHER_DRAW) <= 0) for u in self.cotangents])
            pairs = zip(one.gradients, other.gradients, strict=True)
            sums = [None if a is None or b is None else a + b for a, b in pairs]
            return self.base, CallResults(one.outputs, sums)

        def undefined() -> _Calls:
            tensors = copies_of(self.tensors)
            outputs = [Unused.apply(output) for output in self.runner.forward(tensors)]
            return zero, CallResults(self.base.outputs, self.runner.backward(outputs, tensors))

        yield self.compare("zero", "grad_output was zero.", partial(scaled_by, 0.0))
        yield self.compare("sign", "grad_output was negated.", partial(scaled_by, -1.0))
        yield self.compare("scale", f"grad_output was {large:g} times larger.", partial(scaled_by, large))
        # A tiny term that a large one absorbs, as in a saturated softmax, survives without it.
        absorbed = self.runner.format.eps * max(map(_size, self.base.outputs), default=0.0) * NEGLIGIBLE
        yield self.compare("sum", "grad_output was split into two parts.", split, absorbed)
        yield self.compare("undefined", "grad_output was None.", undefined)

    def threads(self) -> Iterator[RuleTrial]:
        """Runs the backward in both threads. The engine uses one, which would hide thread-local state."""

        def calls() -> _Calls:
            with torch.autograd.set_multithreading_enabled(False):
                return self.call(), self.base

        if self.worker.device.type != "cpu":
            circumstance = "Autograd ran the backward in the device's own thread, and then in the forward's."
            yield self.compare("thread", circumstance, calls)

    def frozen(self) -> Iterator[RuleTrial]:
        checked = self.op.checked

        def without(*frozen: int) -> _Calls:
            tensors = copies_of(self.tensors)
            for index in frozen:
                tensors[index].requires_grad_(False)
            return self.base, self.runner.call(tensors)

        for index in checked[:_MOST_SINGLED_OUT] if len(checked) > 1 else ():
            name, rest = self.op.flat.slots[index].name, [other for other in checked if other != index]
            yield self.compare("frozen", f"{name} did not require grad.", partial(without, index))
            if len(rest) > 1:
                yield self.compare("frozen", f"Only {name} required grad.", partial(without, *rest))

    def layouts(self) -> Iterator[RuleTrial]:
        def cotangents_as(layout: _Layout) -> _Calls:
            laid = [layout(u.clone()) for u in self.cotangents]
            return self.call([u.clone(memory_format=torch.contiguous_format) for u in laid]), self.call(laid)

        for layout, words in _LAYOUTS.items():
            yield self.compare(
                "cotangent-layout", f"grad_output was {words}.", partial(cotangents_as, layout)
            )
        if self.point.wrappers.pinned:
            return  # random numbers are drawn in memory order
        # A module lays out its own parameters.
        passed = [
            (index, tensor)
            for index, (tensor, slot) in enumerate(zip(self.tensors, self.op.flat.slots, strict=True))
            if slot.argument is not None and tensor.layout == torch.strided and tensor.numel() > 1
        ]
        for index, tensor in passed[:_MOST_SINGLED_OUT]:
            if not tensor.is_contiguous():
                yield self._relaid("drawn-layout", index, Tensor.contiguous, "made contiguous")
                continue
            for layout in (transposed, sliced) if tensor.dim() > 1 else (sliced,):
                yield self._relaid("input-layout", index, layout, _LAYOUTS[layout])

    def _relaid(self, rule: Rule, index: int, layout: _Layout, words: str) -> RuleTrial:
        """Compares a call in which one input has another layout."""
        place, given, draws = self.op.flat.slots[index].place, self.tensors[index], DrawsInIndexOrder()

        def relaid() -> CallResults:
            tensors = copies_of(self.tensors)
            tensors[index] = layout(tensors[index].detach()).detach().requires_grad_(given.requires_grad)
            return self.runner.call(tensors)

        def with_equal_draws() -> _Calls:
            with draws.held():
                return self.call(), relaid()

        # Vector and scalar loops round differently, which shows where terms cancel.
        rounding = min(FLOAT32.eps, self.runner.format.eps) * NEGLIGIBLE * min(1.0, _size(given))
        compare = partial(self.compare, rule, f"{place.name} was {words}.", least_noise=rounding)
        found = compare(lambda: (self.base, relaid()))
        if found.spread and found.spread.is_gross:  # an op that seeds itself draws a mask for each layout
            control = compare(with_equal_draws)
            found = control if draws.has_reordered and not control.failure else found
        return replace(found, relaid=place)


def check_contract(worker: WorkerState, request: CheckContract) -> tuple[RuleTrial, ...]:
    contract = _Contract(worker, request.point)
    trials = (*contract.cotangent_values(), *contract.threads(), *contract.frozen(), *contract.layouts())
    if not any(each.rule.endswith("layout") and each.spread and each.spread.is_gross for each in trials):
        return trials
    reach = Reach(contract.op.flat.call)
    in_kernel = reach.is_native or any(kind.__module__.startswith("triton.") for kind in reach.kinds)
    return tuple(replace(each, in_kernel=in_kernel) for each in trials)


def accumulate_twice(worker: WorkerState, request: AccumulateTwice) -> list[Finding]:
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

    once, findings = one_pass({}), []
    for at, twice in one_pass(once).items():
        error = difference_between(2 * as_dense(once[at]), as_dense(twice)).relative if at in once else 0.0
        if error > request.limit:
            findings.append(diagnose_accumulation(request.point, op.flat.slots[at].place, error))
    return findings


PROBES = (check_contract, accumulate_twice)

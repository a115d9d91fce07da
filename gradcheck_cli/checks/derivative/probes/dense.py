"""Checks every entry of a Jacobian that is small enough to form.

One finite-difference step screens all entries. Elements that it leaves open get a step of their own. The
worst entries among those go to `proof.py`, which alone can show a defect.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gradcheck_cli.checks.derivative.data import Discrepancy, InputResult
from gradcheck_cli.checks.derivative.probes.details import with_details
from gradcheck_cli.checks.derivative.probes.entry import Estimate, JacobianEntry
from gradcheck_cli.checks.derivative.probes.pattern import with_pattern
from gradcheck_cli.checks.derivative.probes.proof import EntryProof
from gradcheck_cli.checks.derivative.probes.resolution import check_clearest_entry
from gradcheck_cli.checks.derivative.probes.setup import GradientSetup
from gradcheck_cli.numerics.line import PRECISE_STEP
from gradcheck_cli.numerics.slopes import ONE_SPACING, Slopes, slopes_at_step
from gradcheck_cli.numerics.vector_op import spacing
from gradcheck_cli.ops.tensors import largest, typical
from gradcheck_cli.rounding.formats import FLOAT64
from gradcheck_cli.rounding.tolerances import (
    BEYOND_ROUNDING,
    GROSS_ERROR,
    LIMIT_MARGIN,
    MANY,
    NEARLY_ALL,
    NOISE_MARGIN,
    error_bar,
    noise_bound,
)

UNCLEAR = GROSS_ERROR / 2  # a relative uncertainty that is always worth moving off a kink for
_MOST_REFINED = 64  # elements of one input that get a step of their own
_SAMPLE = 8  # elements that choose a step for all
_MOST_PROOFS = 6  # for one input; each takes some sixty calls
_REUSABLE_STEPS = (PRECISE_STEP / 10, PRECISE_STEP * 10)


class DenseResult(NamedTuple):
    """One input's result, with what is known of each of its elements."""

    summary: InputResult
    uncertainty: Tensor  # the largest error that could hide in the element's entries
    on_kinks: Tensor  # whether that is far more than noise leaves in the other elements

    def merged_with(self, moved: DenseResult) -> InputResult:
        """Returns this result, with the elements that lie on kinks judged by a check at inputs nearby."""
        here, there = self.summary, moved.summary
        if there.error or (here.is_zero and not there.is_zero):
            return there
        if here.is_zero != there.is_zero or not self.on_kinks.any():
            return here
        uncertainty = self.uncertainty.where(~self.on_kinks, self.uncertainty.minimum(moved.uncertainty))
        resolution = min(filter(None, (here.resolution, there.resolution)), default=None)
        return replace(here, uncertainty=_of_nearly_all(uncertainty), resolution=resolution)


def check_every_entry(setup: GradientSetup) -> list[DenseResult]:
    """Compares the whole Jacobian with finite differences. Returns a result for each non-empty input."""
    return [DenseCheck(setup, index).run() for index, block in enumerate(setup.op.inputs) if block.size]


class DenseCheck:
    """The check of one input. Its matrices have a row for each element and a column for each output."""

    def __init__(self, setup: GradientSetup, index: int) -> None:
        self.setup, self.oracle, self.index = setup, setup.oracle, index
        self.block = setup.op.inputs[index]
        self.elements = torch.arange(self.block.size, device=self.oracle.device)
        self.coordinates = self.block.start + self.elements
        self.analytic = setup.jacobians.analytic[self.block.span].double()
        sizes = self.analytic.abs()
        self.row_max, self.column_max = sizes.amax(1), sizes.amax(0)
        self.largest_entry = largest(self.row_max)
        self.has_residue = False  # some entry that should be zero is only nearly so
        self.in_doubt = False  # some entry clearly disagrees, with neither a proof nor an innocent reason

    def run(self) -> DenseResult:
        """Estimates every slope, tries to prove the worst disagreements, and says what is left uncertain."""
        setup, error, resolution = self.setup, None, None
        slope, bar, still_open = self._screen()
        refined = self._slopes_at_own_steps(still_open) if len(still_open) else None
        if refined:
            slope[still_open], bar[still_open] = refined.value, refined.bar
        # No step moves an infinite input, such as a masked logit, so its slope is zero.
        infinite = self.oracle.x[self.coordinates].isinf().nonzero()[:, 0]
        slope[infinite], bar[infinite] = 0.0, 0.0
        # A backward that wrongly gives zero must still be judged against the true size.
        sure_slope = largest((slope[still_open].abs() - bar[still_open]).clamp(min=0))
        self.largest_entry = max(self.largest_entry, sure_slope)
        if refined and self.largest_entry:
            error = self._prove_worst(still_open, refined)
        uncertainty = (self.analytic - slope).abs_().add_(bar).amax(1).nan_to_num_(torch.inf, torch.inf)
        is_zero = self._is_zero(uncertainty, sure_slope)
        if setup.request.with_resolution and not (is_zero or error):
            error, resolution = self._check_clearest_entry(slope, bar)
        if error:
            allowed = setup.tolerance * self._least_scales(slice(None)).clamp_(min=error.scale)
            error = with_details(setup, with_pattern(error, self.block, self.analytic, slope, bar, allowed))
        return self._result(uncertainty, is_zero, resolution, error)

    def _is_zero(self, uncertainty: Tensor, sure_slope: float) -> bool:
        """Whether the gradient is zero but for rounding or a solver's residue, so has no relative error.

        `sure_slope` is the largest slope that finite differences show beyond their error bars.
        """
        is_unclear = float(uncertainty.median()) > BEYOND_ROUNDING * self.largest_entry
        return (
            not self.largest_entry
            or (is_unclear and not sure_slope and self.setup.is_only_rounding[self.index])
            or (self.has_residue and self.setup.is_all_residue(self.index, self.largest_entry))
        )

    def _result(
        self, uncertainty: Tensor, is_zero: bool, resolution: float | None, error: Discrepancy | None
    ) -> DenseResult:
        """Sums up the check, given each element's absolute uncertainty."""
        uncertainty = uncertainty if is_zero else uncertainty / self.largest_entry
        nonzero = self.row_max[self.row_max > 0]
        summary = InputResult(
            self.setup.op.slots[self.index].place,
            self.largest_entry,
            _of_nearly_all(uncertainty),
            is_zero,
            resolution,
            error,
            self.in_doubt,
            small_entry=float(nonzero.quantile(1 - NEARLY_ALL)) if len(nonzero) else 0.0,
        )
        from_noise = 0.0 if self.oracle.format == FLOAT64 else float(uncertainty.min())
        on_kinks = uncertainty > min(UNCLEAR, MANY * max(self.setup.tolerance, from_noise))
        return DenseResult(summary, uncertainty, on_kinks)

    def _screen(self) -> tuple[Tensor, Tensor, Tensor]:
        """Returns a first slope and error bar for every entry, and the elements that need a closer look."""
        if self.oracle.format == FLOAT64:
            slope, bar = self._at_usual_step()
            still_open = self._left_open(slope, bar)
            step = PRECISE_STEP * float(self.oracle.unit[self.coordinates].min())
            allowed_noise = step * self.setup.allowed(self.largest_entry)
            # Close agreement needs no measured noise. Otherwise noise may show that this step is too short.
            if not len(still_open) or error_bar(largest(self.setup.sigma)) <= allowed_noise:
                return slope, bar, still_open[_head_and_sample(len(still_open), _MOST_REFINED)]
        if self.block.size <= _MOST_REFINED:  # few enough for each to get a step of its own
            return torch.empty_like(self.analytic), torch.empty_like(self.analytic), self.elements
        slope, bar = self._at_sampled_step()
        # The worst elements are refined even if these wide bars cover them, since that narrows the bars.
        still_open = self._disagreements(slice(None), slope, bar / 2)[0]
        return slope, bar, still_open[_head_and_sample(len(still_open), _MOST_REFINED)]

    def _at_usual_step(self) -> tuple[Tensor, Tensor]:
        """Returns central differences at a step near 1e-6, and the error that the outputs' last bit causes.

        If the user's gradcheck has had such an eps, its differences are used again.
        """
        jacobians, oracle = self.setup.oracle_jacobians, self.oracle
        for eps in jacobians.measured_steps:
            if _REUSABLE_STEPS[0] <= eps <= _REUSABLE_STEPS[1]:
                central = jacobians.central(eps)[self.block.span]
                return central.clone(), (oracle.y_spacing / eps).expand_as(central).clone()
        x, step = oracle.x[self.coordinates], PRECISE_STEP * oracle.unit[self.coordinates]
        ends = torch.stack([x - step, x + step], 1)
        pairs, width = jacobians.shifted(self.coordinates.repeat_interleave(2), ends.flatten()), ends.diff()
        return (pairs[1::2] - pairs[0::2]).div_(width), 2 * oracle.y_spacing / width

    def _at_sampled_step(self) -> tuple[Tensor, Tensor]:
        """Returns slopes and error bars at one step for all: the median of a few elements' best steps."""
        evenly_spread = torch.linspace(0, self.block.size - 1, _SAMPLE).long()
        sample = self._slopes_at_own_steps(self.elements[evenly_spread])
        significant = sample.value.abs() > sample.bar
        # Those slopes are extrapolated. A single difference needs a shorter step for the same truncation.
        step = (sample.step[significant] if bool(significant.any()) else sample.step).median() / 2
        shortest = spacing(self.oracle.x, self.oracle.inputs)[self.coordinates] * ONE_SPACING
        found = slopes_at_step(self.setup.oracle_jacobians, self.coordinates, torch.maximum(step, shortest))
        return found.central, error_bar(self.setup.sigma) / found.step

    def _slopes_at_own_steps(self, elements: Tensor) -> Slopes:
        """Returns these input elements' slopes, each at the finite-difference step that suits it.

        Each is measured only as precisely as its size needs. Where the backward gives zero, the size of this
        input's typical entry is expected.
        """
        expected = self._least_scales(elements)
        return self.setup.slopes(
            self.coordinates[elements], expected.where(expected > 0, typical(self.row_max))
        )

    def _left_open(self, slope: Tensor, bar: Tensor) -> Tensor:
        """Returns the elements for which these slopes cannot rule out an error, the worst first."""
        most_error = (self.analytic - slope).abs_().add_(bar if self.largest_entry else 0.0)
        most_error = most_error.amax(1).nan_to_num_(torch.inf)
        is_open = most_error > self.setup.allowed(self.largest_entry)
        # A small entry can be wrong by less than the largest one is allowed.
        elements, outputs, excess = self._disagreements(slice(None), slope, noise_bound(bar))
        for k in _head_and_sample(len(elements), _MOST_REFINED):
            element = int(elements[k])
            if not is_open[element] and self._scale_if_too_far_off(
                element, int(outputs[k]), float(excess[k])
            ):
                is_open[element] = True
        order = most_error.argsort(descending=True, stable=True)
        return order[is_open[order]]

    def _least_scales(self, elements: Tensor | slice) -> Tensor:
        """Returns, for each entry of these elements, the smaller of its row's and its column's maximum.

        Errors are relative to at least this. A huge entry in another row and column then excuses nothing.
        """
        return torch.minimum(self.row_max[elements, None], self.column_max)

    def _disagreements(
        self, elements: Tensor | slice, slope: Tensor, bar: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Finds the rows of `slope` that differ from the backward by more than error bar plus tolerance.

        Returns those rows, the worst first, with each one's worst output and its excess over the error bar.
        """
        excess = (self.analytic[elements] - slope).abs_().sub_(bar).nan_to_num_(torch.inf, torch.inf, 0.0)
        allowed = self._least_scales(elements).mul_(self.setup.tolerance).clamp_(min=self.setup.underflow)
        excess, outputs = excess.masked_fill_(excess <= allowed, 0.0).max(1)
        rows = excess.argsort(descending=True, stable=True)[: int(excess.count_nonzero())]
        return rows, outputs[rows], excess[rows]

    def _entry(self, element: int, output: int) -> JacobianEntry:
        return JacobianEntry(self.setup, self.block.start + element, output)

    def _scale_if_too_far_off(
        self, element: int, output: int, error: float, slope: float = 0.0
    ) -> float | None:
        """Returns the size of the entries around this one, or None if `error` is allowed at that size.

        `slope` is a size that the true entry is known to reach, whatever the backward gives.
        """
        least = max(float(self.row_max[element].minimum(self.column_max[output])), slope)
        most, excusing = max(self.largest_entry, slope), error / self.setup.tolerance
        scale = self._entry(element, output).scale(least, most, enough=excusing)
        return scale if scale and error > self.setup.allowed(scale) else None

    def _suspects(self, elements: Tensor, refined: Slopes) -> list[tuple[JacobianEntry, float, Estimate]]:
        """Returns the entry, scale and slope of each element's worst disagreement that is worth a proof."""
        suspects, found = [], self._disagreements(elements, refined.value, refined.bar / 2)
        for row, output, excess in zip(*(part.tolist() for part in found), strict=True):
            slope = Estimate(*(float(part[row, output]) for part in refined))
            entry = self._entry(element := int(elements[row]), output)
            if self.setup.is_residue(
                float(self.analytic[element, output]), slope.value, slope.bar, entry.unit
            ):
                self.has_residue = True
                continue
            sure_slope = abs(slope.value) - slope.bar
            if excess < math.inf and (
                scale := self._scale_if_too_far_off(element, output, excess, sure_slope)
            ):
                suspects.append((entry, scale, slope))
        return suspects

    def _prove_worst(self, elements: Tensor, refined: Slopes) -> Discrepancy | None:
        """Tries to prove a few of these elements' entries wrong, and returns the first that is.

        One that is far off, with neither a proof nor an innocent reason, puts the gradient in doubt.
        """
        suspects = self._suspects(elements, refined)
        for k in _head_and_sample(len(suspects), _MOST_PROOFS):
            proof = EntryProof(*suspects[k])
            if error := proof.run():
                return error
            is_far_off = proof.difference - 2 * proof.estimate.bar > LIMIT_MARGIN * proof.allowed
            self.in_doubt |= is_far_off and not proof.is_explained
        return None

    def _check_clearest_entry(self, slope: Tensor, bar: Tensor) -> tuple[Discrepancy | None, float | None]:
        """Picks a large entry with a narrow error bar, and returns `check_clearest_entry`'s result for it."""
        sizes, outputs = slope.abs().nan_to_num_(0.0, 0.0).max(1)
        bars = bar.gather(1, outputs[:, None])[:, 0].nan_to_num(torch.inf)
        # The element at which a barely detectable error would stand furthest clear of the error bar.
        detectable = self.setup.tolerance + NOISE_MARGIN * float((bars / sizes).nan_to_num(torch.inf).min())
        element = int((min(detectable, 1.0) * sizes - bars).argmax())
        where = element, int(outputs[element])
        uncertainty = float(((self.analytic[where] - slope[where]).abs() + bars[element]) / sizes[element])
        return check_clearest_entry(self._entry(*where), self.largest_entry, uncertainty)


def _of_nearly_all(uncertainty: Tensor) -> float:
    """Returns the uncertainty that nine elements in ten stay within. Other seeds cover the few on kinks."""
    return float(uncertainty.sort().values[int(NEARLY_ALL * len(uncertainty))])


def _head_and_sample(count: int, most: int) -> list[int]:
    """Returns up to `most` positions in a ranking of `count`: half from its head, half spread over the rest.

    The head may be all kinks, which would crowd out a smaller error that is real.
    """
    if count <= most:
        return list(range(count))
    return [*range(most // 2), *np.linspace(most // 2, count - 1, most // 2).astype(int).tolist()]

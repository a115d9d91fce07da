"""Holds every entry of the Jacobian to a slope with an error bar.

One step, chosen from the forward alone, screens all entries. Those that it leaves open climb the ladder,
and the worst of those get the close look that alone can convict.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from gradcheck_cli.checks.derivative.data import Discrepancy, InputReading
from gradcheck_cli.checks.derivative.probes.pattern import describe
from gradcheck_cli.checks.derivative.probes.proof import CloseLook
from gradcheck_cli.checks.derivative.probes.resolution import hold_to_clearest
from gradcheck_cli.checks.derivative.probes.surroundings import size_around
from gradcheck_cli.checks.derivative.probes.truth import GradientAndTruth
from gradcheck_cli.numerics.ladder import ONE_SPACING, Slopes, measure_rung
from gradcheck_cli.numerics.line import PRECISE_STEP
from gradcheck_cli.numerics.vector_op import spacing
from gradcheck_cli.ops.tensors import largest, largest_ordinary, typical
from gradcheck_cli.rounding.formats import FLOAT64
from gradcheck_cli.rounding.tolerances import BEYOND_ROUNDING, FEW, NEARLY_ALL, error_bar, noise_bound

_LADDERS = 64  # elements of one input
_SAMPLE = 8  # elements that choose a step for all
_CLOSE_LOOKS = 6  # for one input; each takes some sixty calls
_REUSABLE_STEPS = (PRECISE_STEP / 10, PRECISE_STEP * 10)
_SMALL_SLOPE = 1e-3  # of an output over an input


@dataclass
class JacobianReading:
    """An InputReading before its elements' uncertainties are summed up."""

    summary: InputReading
    uncertainty: Tensor  # for each element: the largest relative error that could hide in its entries


class InputCheck:
    def __init__(self, pair: GradientAndTruth, index: int) -> None:
        self.pair, self.index = pair, index
        self.truth = pair.truth.vector_op
        self.block = pair.own.vector_op.inputs[index]
        self.coordinates = torch.arange(self.block.start, self.block.stop, device=self.truth.device)
        self.analytic = pair.own.analytic[self.block.span].double()
        sizes = self.analytic.abs()
        self.by_element, self.by_output = sizes.amax(1), sizes.amax(0)
        self.scale, self.ordinary = largest(self.by_element), largest_ordinary(self.by_element)
        self.has_residue = False

    def _crossing(self, elements: Tensor | slice) -> Tensor:
        """Returns, for each entry of these elements, the size that its row and its column both reach."""
        return torch.minimum(self.by_element[elements, None], self.by_output)

    def _size_around(self, element: int, output: int, slope: float, error: float) -> float | None:
        """Returns the size of the entries around one, or None if that excuses its error."""
        crossing = max(float(self._crossing(slice(element, element + 1))[0, output]), slope)
        enough, coordinate = error / self.pair.tolerance, self.block.start + element
        size = size_around(self.pair, coordinate, output, crossing, max(self.scale, slope), enough)
        return size if size and error > self.pair.allowed(size) else None

    def _suspects(
        self, elements: Tensor | slice, slope: Tensor, bar: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the rows that disagree beyond the bar, worst first, with each one's output and excess."""
        excess = (self.analytic[elements] - slope).abs_().sub_(bar).nan_to_num_(torch.inf, torch.inf, 0.0)
        allowed = self._crossing(elements).mul_(self.pair.tolerance).clamp_(min=self.pair.underflow)
        excess, outputs = excess.masked_fill_(excess <= allowed, 0.0).max(1)
        rows = excess.argsort(descending=True, stable=True)[: int(excess.count_nonzero())]
        return rows, outputs[rows], excess[rows]

    def _screen_precisely(self) -> tuple[Tensor, Tensor]:
        """Returns slopes and bars at float64's usual step. Close agreement needs no measured noise."""
        jacobians, truth = self.pair.truth, self.truth
        rounding = spacing(truth.y, truth.outputs)
        for eps in jacobians.measured_steps:
            if _REUSABLE_STEPS[0] <= eps <= _REUSABLE_STEPS[1]:
                central = jacobians.central(eps)[self.block.span]
                return central.clone(), (rounding / eps).expand_as(central).clone()
        x, step = truth.x[self.coordinates], PRECISE_STEP * truth.unit[self.coordinates]
        ends = torch.stack([x - step, x + step], 1)
        pairs, width = jacobians.shifted(self.coordinates.repeat_interleave(2), ends.flatten()), ends.diff()
        return (pairs[1::2] - pairs[0::2]).div_(width), 2 * rounding / width

    def _screen_noisily(self) -> tuple[Tensor, Tensor]:
        """Returns slopes and bars at one step, the typical choice of the ladder on a few elements."""
        sample = self.coordinates[torch.linspace(0, self.block.size - 1, _SAMPLE).long()]
        slopes = self._climb(sample)
        telling = slopes.value.abs() > slopes.bar
        # The ladder extrapolates; a single difference needs a shorter step for the same truncation.
        step = (slopes.step[telling] if bool(telling.any()) else slopes.step).median() / 2
        least = spacing(self.truth.x, self.truth.inputs)[self.coordinates] * ONE_SPACING
        rung = measure_rung(self.pair.truth, self.coordinates, torch.maximum(step, least), slice(None))
        return rung.central, error_bar(self.pair.sigma) / rung.step

    def _climb(self, coordinates: Tensor) -> Slopes:
        # Where the backward gives zero it offers no size, and its other entries or the outputs stand in.
        usual = typical(self.by_element)
        usual = usual or largest(self.truth.y) / float(self.truth.unit[coordinates].max()) * _SMALL_SLOPE
        crossing = self._crossing(coordinates - self.block.start)
        return self.pair.climb(coordinates, crossing.where(crossing > 0, usual))

    def _left_open(self, slope: Tensor, bar: Tensor) -> Tensor:
        """Returns the elements that float64's usual step neither confirms nor excuses."""
        doubt = (self.analytic - slope).abs_().add_(bar if self.scale else 0.0).amax(1).nan_to_num_(torch.inf)
        unclear = doubt > self.pair.allowed(self.scale)
        rows, outputs, excess = self._suspects(slice(None), slope, noise_bound(bar))
        for k in _spread_over(len(rows), _LADDERS):
            element, output = int(rows[k]), int(outputs[k])
            if not unclear[element] and self._size_around(element, output, 0.0, float(excess[k])):
                unclear[element] = True
        order = doubt.argsort(descending=True, stable=True)
        return order[unclear[order]]

    def _estimate(self) -> tuple[Tensor, Tensor, Tensor, Slopes | None]:
        """Returns every entry's slope and bar, the elements that climbed the ladder, and their slopes."""
        precise = self.truth.format == FLOAT64
        if precise:
            slope, bar = self._screen_precisely()
            elements = self._left_open(slope, bar)
            if not len(elements):
                return slope, bar, elements, None
            step = PRECISE_STEP * float(self.truth.unit[self.coordinates].min())
            precise = error_bar(largest(self.pair.sigma)) <= step * self.pair.allowed(self.scale)
        if not precise and self.block.size <= _LADDERS:
            slopes = self._climb(self.coordinates)
            return slopes.value.clone(), slopes.bar.clone(), self.coordinates - self.block.start, slopes
        if not precise:
            slope, bar = self._screen_noisily()
            # The worst elements climb even if the screen's wide bars cover them: the ladder's are narrower.
            elements = self._suspects(slice(None), slope, bar / 2)[0]
        elements = elements[_spread_over(len(elements), _LADDERS)]
        if not len(elements):
            return slope, bar, elements, None
        slopes = self._climb(self.coordinates[elements])
        slope[elements], bar[elements] = slopes.value, slopes.bar
        return slope, bar, elements, slopes

    def _look_closely(self, elements: Tensor, slopes: Slopes) -> tuple[Discrepancy | None, int]:
        """Returns the first conviction, and how many elements are left in doubt."""
        suspects = []
        for row, output, excess in zip(
            *(part.tolist() for part in self._suspects(elements, slopes.value, slopes.bar / 2)), strict=True
        ):
            slope, bar, step = (float(part[row, output]) for part in (slopes.value, slopes.bar, slopes.step))
            element = int(elements[row])
            unit = float(self.truth.unit[self.block.start + element])
            # Residues are set aside here, lest they take all the close looks.
            if self.pair.is_residue(float(self.analytic[element, output]) * unit, slope * unit, bar * unit):
                self.has_residue = True
            elif math.isfinite(excess) and (
                size := self._size_around(element, output, abs(slope) - bar, excess)
            ):
                suspects.append((self.block.start + element, output, size, slope, bar, step))
        doubts = 0
        for k in _spread_over(len(suspects), _CLOSE_LOOKS):
            coordinate, output, size, slope, bar, step = suspects[k]
            found, kinked = CloseLook(self.pair, coordinate, output, size).examine(slope, bar, step)
            if found.exceeds(self.pair.max_error):
                return found, 0
            self.has_residue |= found.residue
            error, allowed = abs(found.analytic - slope), self.pair.allowed(size)
            unsettled = abs(found.slope - found.analytic) + found.bar > error / 2 and not kinked
            # Noise is only estimated, and where a gradient is nothing else, a few entries pass it by chance.
            bound = 2 * bar * (FEW if self.pair.vanishing[self.index] else 1)
            certain = error - bound > FEW * max(allowed, self.pair.allowed(self.ordinary))
            doubts += certain and unsettled and found.proven * size <= allowed
        return None, doubts

    def _hold_to_clearest(self, slope: Tensor, bar: Tensor) -> tuple[Discrepancy | None, float | None]:
        """Takes the largest entry among those whose relative error bars are near the narrowest."""
        sizes, outputs = slope.abs().nan_to_num_(0.0, 0.0).max(1)
        bars = bar.gather(1, outputs[:, None])[:, 0].nan_to_num(torch.inf)
        share = self.pair.tolerance + FEW * float((bars / sizes).nan_to_num(torch.inf).min())
        element = int((min(share, 1.0) * sizes - bars).argmax())
        entry = element, int(outputs[element])
        unseen = float(((self.analytic[entry] - slope[entry]).abs() + bars[element]) / sizes[element])
        return hold_to_clearest(self.pair, self.block.start + element, entry[1], self.scale, unseen)

    def read(self) -> JacobianReading:
        slope, bar, elements, slopes = self._estimate()
        # No step moves an infinite input, such as a masked logit, so its slope is zero.
        masked = self.truth.x[self.coordinates].isinf().nonzero()[:, 0]
        slope[masked], bar[masked] = 0.0, 0.0
        sure = largest((slope[elements].abs() - bar[elements]).clamp(min=0))
        self.scale = max(self.scale, sure)
        discrepancy, doubts = self._look_closely(elements, slopes) if slopes and self.scale else (None, 0)
        uncertainty = (self.analytic - slope).abs_().add_(bar).amax(1).nan_to_num_(torch.inf, torch.inf)
        unclear = float(uncertainty.median()) > BEYOND_ROUNDING * self.scale
        zero = not self.scale or (unclear and not sure and self.pair.vanishing[self.index])
        if self.has_residue and self.scale * typical(self.truth.unit[self.coordinates]) <= self.pair.residue:
            zero = True
        resolution = None
        if self.pair.with_resolution and not (zero or discrepancy):
            discrepancy, resolution = self._hold_to_clearest(slope, bar)
        if discrepancy:
            allowed = self.pair.tolerance * self._crossing(slice(None)).clamp_(min=discrepancy.scale)
            discrepancy = describe(discrepancy, self.block, self.analytic, slope, bar, allowed)
        summary = InputReading(
            self.pair.own.vector_op.slots[self.index].place,
            self.scale,
            torch.inf,
            zero,
            resolution,
            discrepancy=discrepancy,
            doubts=doubts,
            least=float(self.by_element[self.by_element > 0].quantile(1 - NEARLY_ALL))
            if largest(self.by_element)
            else 0.0,
        )
        return JacobianReading(summary, uncertainty if zero else uncertainty / self.scale)


def _spread_over(count: int, most: int) -> list[int]:
    """Picks the head of a ranking and a sample of the rest, lest kinks crowd out a small common error."""
    half = most // 2
    return (
        list(range(count))
        if count <= most
        else [*range(half), *np.linspace(half, count - 1, half).astype(int).tolist()]
    )


def read_inputs(pair: GradientAndTruth) -> list[JacobianReading]:
    vector_op = pair.own.vector_op
    return [
        InputCheck(pair, index).read()
        for index, block in enumerate(vector_op.inputs)
        if block.size and len(vector_op.y)
    ]


def summed_up(reading: JacobianReading) -> InputReading:
    """Returns the reading with its uncertainty. A few elements on a kink are left to other seeds."""
    ordered = reading.uncertainty.sort().values
    return replace(reading.summary, uncertainty=float(ordered[int(NEARLY_ALL * len(ordered))]))

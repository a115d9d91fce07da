"""Holds every entry of the Jacobian to a slope with an error bar.

One step, chosen from the forward alone, screens all entries. Those that it leaves open climb the ladder,
and the worst of those get the close look that alone can convict.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gradcheck_cli.checks.derivative.data import Discrepancy, InputReading
from gradcheck_cli.checks.derivative.probes.pattern import describe
from gradcheck_cli.checks.derivative.probes.proof import CloseLook
from gradcheck_cli.checks.derivative.probes.truth import GradientAndTruth
from gradcheck_cli.formats import FLOAT64
from gradcheck_cli.numerics.ladder import ONE_SPACING, Slopes, measure_rung
from gradcheck_cli.numerics.vector_op import spacing
from gradcheck_cli.ops.tensors import largest
from gradcheck_cli.tolerances import BEYOND_ROUNDING, NEARLY_ALL, error_bar

_LADDERS = 64  # elements of one input
_SAMPLE = 8  # elements that choose a step for all
_CLOSE_LOOKS = 6  # for one input; each takes some sixty calls
_PRECISE_STEP = 1e-6  # near the cube root of float64's rounding, where that and curvature balance
_REUSABLE_STEPS = (_PRECISE_STEP / 10, _PRECISE_STEP * 10)
_SMALL_SLOPE = 1e-3  # of an output over an input


@dataclass
class Reading:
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
        self.scale = largest(self.analytic)

    @property
    def allowed(self) -> float:
        return self.pair.allowed(self.scale)

    def _screen_precisely(self) -> tuple[Tensor, Tensor]:
        """Returns slopes and bars at float64's usual step. Close agreement needs no measured noise."""
        jacobians, truth = self.pair.truth, self.truth
        rounding = spacing(truth.y, truth.outputs)
        for eps in jacobians.measured_steps:
            if _REUSABLE_STEPS[0] <= eps <= _REUSABLE_STEPS[1]:
                central = jacobians.central(eps)[self.block.span]
                return central.clone(), (rounding / eps).expand_as(central).clone()
        x, step = truth.x[self.coordinates], _PRECISE_STEP * truth.unit[self.coordinates]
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
        # An input whose backward gives zero offers no scale, and the outputs' own size stands in.
        scale = self.scale or largest(self.truth.y) / float(self.truth.unit[coordinates].max()) * _SMALL_SLOPE
        return self.pair.climb(coordinates, scale)

    def _open_elements(self, slope: Tensor, bar: Tensor | float) -> Tensor:
        """Returns the elements that disagree beyond the bar, the worst first."""
        excess = (self.analytic - slope).abs_().sub_(bar).amax(1).nan_to_num_(torch.inf)
        order = excess.argsort(descending=True, stable=True)
        return order[excess[order] > self.allowed]

    def _estimate(self) -> tuple[Tensor, Tensor, Tensor, Slopes | None]:
        """Returns every entry's slope and bar, the elements that climbed the ladder, and their slopes."""
        everything = self.coordinates - self.block.start
        precise = self.truth.format == FLOAT64
        if precise:
            slope, bar = self._screen_precisely()
            elements = self._open_elements(slope, -bar if self.scale else 0.0)
            if not len(elements):
                return slope, bar, elements, None
            precise = (
                error_bar(largest(self.pair.sigma))
                <= _PRECISE_STEP * float(self.truth.unit[self.coordinates].min()) * self.allowed
            )
        if not precise and self.block.size <= _LADDERS:
            slopes = self._climb(self.coordinates)
            return slopes.value.clone(), slopes.bar.clone(), everything, slopes
        if not precise:
            slope, bar = self._screen_noisily()
            # The worst elements climb even if the screen's wide bars cover them: the ladder's are narrower.
            elements = self._open_elements(slope, bar / 2)
        if len(elements) > _LADDERS:
            # Kinks give the largest gaps, and must not crowd out a small error that is everywhere.
            rest = torch.linspace(_LADDERS // 2, len(elements) - 1, _LADDERS // 2).long()
            elements = torch.cat([elements[: _LADDERS // 2], elements[rest]])
        if not len(elements):
            return slope, bar, elements, None
        slopes = self._climb(self.coordinates[elements])
        slope[elements], bar[elements] = slopes.value, slopes.bar
        return slope, bar, elements, slopes

    def _look_closely(self, elements: Tensor, slopes: Slopes) -> tuple[Discrepancy | None, int]:
        """Returns the worst discrepancy, and how many elements are left in doubt."""
        error = (self.analytic[elements] - slopes.value).abs()
        excess, outputs = (error - slopes.bar / 2).nan_to_num(0.0, neginf=0.0).max(1)
        certain = (error - 2 * slopes.bar).amax(1) > self.allowed
        order = excess.argsort(descending=True, stable=True)
        suspects = order[excess[order] > self.allowed].tolist()
        if len(suspects) > _CLOSE_LOOKS:
            half = _CLOSE_LOOKS // 2
            suspects = suspects[:half] + suspects[half :: (len(suspects) - half) // half][:half]
        worst, doubts = None, 0
        for row in suspects:
            entry = row, int(outputs[row])
            look = CloseLook(self.pair, int(self.coordinates[elements[row]]), entry[1], self.scale)
            found, kinked = look.examine(
                float(slopes.value[entry]), float(slopes.bar[entry]), float(slopes.step[entry])
            )
            if found.exceeds(self.pair.max_error):
                return found, 0
            worst = found if worst is None or found.proven > worst.proven else worst
            unsettled = abs(found.slope - found.analytic) + found.bar > float(error[entry]) / 2
            doubts += (
                bool(certain[row]) and unsettled and not kinked and found.proven * self.scale <= self.allowed
            )
        return worst, doubts

    def read(self) -> Reading:
        slope, bar, elements, slopes = self._estimate()
        # No step moves an infinite input, such as a masked logit, so its slope is zero.
        masked = self.truth.x[self.coordinates].isinf().nonzero()[:, 0]
        slope[masked], bar[masked] = 0.0, 0.0
        sure = largest((slope[elements].abs() - bar[elements]).clamp(min=0))
        self.scale = max(self.scale, sure)
        discrepancy, doubts = self._look_closely(elements, slopes) if slopes and self.scale else (None, 0)
        if discrepancy and discrepancy.exceeds(self.pair.max_error):
            discrepancy = describe(discrepancy, self.block, self.analytic, slope, bar, self.pair.tolerance)
        uncertainty = (self.analytic - slope).abs_().add_(bar).amax(1).nan_to_num_(torch.inf, torch.inf)
        unclear = float(uncertainty.median()) > BEYOND_ROUNDING * self.scale
        zero = not self.scale or (unclear and not sure and self.pair.vanishing[self.index])
        place = self.pair.own.vector_op.slots[self.index].place
        summary = InputReading(place, self.scale, torch.inf, zero, discrepancy=discrepancy, doubts=doubts)
        return Reading(summary, uncertainty if zero else uncertainty / self.scale)


def read_inputs(pair: GradientAndTruth) -> list[Reading]:
    vector_op = pair.own.vector_op
    return [
        InputCheck(pair, index).read()
        for index, block in enumerate(vector_op.inputs)
        if block.size and len(vector_op.y)
    ]


def summed_up(reading: Reading) -> InputReading:
    """Returns the reading with its resolution. A few elements on a kink are left to other seeds."""
    ordered = reading.uncertainty.sort().values
    return replace(reading.summary, resolution=float(ordered[int(NEARLY_ALL * len(ordered))]))

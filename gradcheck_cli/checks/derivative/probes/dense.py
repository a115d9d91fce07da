"""Checks every entry of a Jacobian that is small enough to form.

One finite-difference step, chosen from the forward alone, screens all entries. Those that it leaves open get
a step of their own, and the worst of those are put to the proof, which alone can show a defect.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from gradcheck_cli.checks.derivative.data import Discrepancy, InputReading
from gradcheck_cli.checks.derivative.probes.entry import EntrySlope, JacobianEntry
from gradcheck_cli.checks.derivative.probes.pattern import with_pattern
from gradcheck_cli.checks.derivative.probes.proof import EntryProof
from gradcheck_cli.checks.derivative.probes.resolution import check_clearest_entry
from gradcheck_cli.checks.derivative.probes.setup import GradientSetup
from gradcheck_cli.numerics.line import PRECISE_STEP
from gradcheck_cli.numerics.slopes import ONE_SPACING, Slopes, slopes_at_step
from gradcheck_cli.numerics.vector_op import spacing
from gradcheck_cli.ops.tensors import largest, largest_ordinary, typical
from gradcheck_cli.rounding.formats import FLOAT64
from gradcheck_cli.rounding.tolerances import (
    BEYOND_ROUNDING,
    LIMIT_MARGIN,
    NEARLY_ALL,
    NOISE_MARGIN,
    error_bar,
    noise_bound,
)

_MOST_REFINED = 64  # elements of one input that get a step of their own
_SAMPLE = 8  # elements that choose a step for all
_MOST_PROOFS = 6  # for one input; each takes some sixty calls
_REUSABLE_STEPS = (PRECISE_STEP / 10, PRECISE_STEP * 10)
_SMALL_SLOPE = 1e-3  # expected where the backward is all zero, as a share of output size over input size


@dataclass
class DenseReading:
    """An input's reading, with the uncertainty of each element still apart."""

    summary: InputReading
    uncertainty: Tensor  # for each element: the largest relative error that could hide in its entries

    def summed_up(self) -> InputReading:
        """Returns it with the uncertainty that nearly all elements meet. Other seeds cover a few on kinks."""
        ordered = self.uncertainty.sort().values
        return replace(self.summary, uncertainty=float(ordered[int(NEARLY_ALL * len(ordered))]))


def check_every_entry(setup: GradientSetup) -> list[DenseReading]:
    """Returns a reading for each input that has elements."""
    return [DenseCheck(setup, index).read() for index, block in enumerate(setup.op.inputs) if block.size]


class DenseCheck:
    """The check of one input. Its matrices have a row for each element and a column for each output."""

    def __init__(self, setup: GradientSetup, index: int) -> None:
        self.setup, self.oracle, self.index = setup, setup.oracle, index
        self.block = setup.op.inputs[index]
        self.coordinates = torch.arange(self.block.start, self.block.stop, device=self.oracle.device)
        self.analytic = setup.jacobians.analytic[self.block.span].double()
        sizes = self.analytic.abs()
        self.row_max, self.column_max = sizes.amax(1), sizes.amax(0)
        self.scale = largest(self.row_max)
        self.has_residue = False

    def read(self) -> DenseReading:
        """Estimates every slope, tries to prove the worst disagreements, and says what is left uncertain."""
        setup = self.setup
        slope, bar, elements = self._screen()
        refined = self._slopes_at_own_steps(elements) if len(elements) else None
        if refined:
            slope[elements], bar[elements] = refined.value, refined.bar
        # No step moves an infinite input, such as a masked logit, so its slope is zero.
        masked = self.oracle.x[self.coordinates].isinf().nonzero()[:, 0]
        slope[masked], bar[masked] = 0.0, 0.0
        sure_slope = largest((slope[elements].abs() - bar[elements]).clamp(min=0))
        self.scale = max(self.scale, sure_slope)
        found, doubts = self._prove_worst(elements, refined) if refined and self.scale else (None, 0)

        uncertainty = (self.analytic - slope).abs_().add_(bar).amax(1).nan_to_num_(torch.inf, torch.inf)
        unclear = float(uncertainty.median()) > BEYOND_ROUNDING * self.scale
        zero = not self.scale or (unclear and not sure_slope and setup.vanishes[self.index])
        zero = zero or (self.has_residue and setup.is_all_residue(self.index, self.scale))
        resolution = None
        if setup.with_resolution and not (zero or found):
            found, resolution = self._check_clearest_entry(slope, bar)
        if found:
            allowed = setup.tolerance * self._local_sizes(slice(None)).clamp_(min=found.scale)
            found = with_pattern(found, self.block, self.analytic, slope, bar, allowed)
        nonzero = self.row_max[self.row_max > 0]
        least = float(nonzero.quantile(1 - NEARLY_ALL)) if len(nonzero) else 0.0
        place = setup.op.slots[self.index].place
        summary = InputReading(
            place, self.scale, torch.inf, zero, resolution, least, discrepancy=found, doubts=doubts
        )
        return DenseReading(summary, uncertainty if zero else uncertainty / self.scale)

    def _screen(self) -> tuple[Tensor, Tensor, Tensor]:
        """Returns a first slope and bar for every entry, and the elements that need a step of their own."""
        if self.oracle.format == FLOAT64:
            slope, bar = self._at_usual_step()
            elements = self._left_open(slope, bar)
            step = PRECISE_STEP * float(self.oracle.unit[self.coordinates].min())
            allowed = step * self.setup.allowed(self.scale)
            # Close agreement needs no measured noise. Otherwise noise may show that this step is too short.
            if not len(elements) or error_bar(largest(self.setup.sigma)) <= allowed:
                return slope, bar, elements[_head_and_sample(len(elements), _MOST_REFINED)]
        if self.block.size <= _MOST_REFINED:
            return torch.empty_like(self.analytic), torch.empty_like(self.analytic), self._all_elements()
        slope, bar = self._at_sampled_step()
        # The worst elements are refined even if these wide bars cover them, since that narrows the bars.
        elements = self._disagreements(slice(None), slope, bar / 2)[0]
        return slope, bar, elements[_head_and_sample(len(elements), _MOST_REFINED)]

    def _all_elements(self) -> Tensor:
        return self.coordinates - self.block.start

    def _at_usual_step(self) -> tuple[Tensor, Tensor]:
        """Returns slopes and bars at float64's usual step. It reuses a trial's, if that had such a step."""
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
        """Returns slopes and bars at one step for all: the median of the best steps of a few elements."""
        sample = self._slopes_at_own_steps(
            self._all_elements()[torch.linspace(0, self.block.size - 1, _SAMPLE).long()]
        )
        significant = sample.value.abs() > sample.bar
        # Those slopes are extrapolated. A single difference needs a shorter step for the same truncation.
        step = (sample.step[significant] if bool(significant.any()) else sample.step).median() / 2
        least = spacing(self.oracle.x, self.oracle.inputs)[self.coordinates] * ONE_SPACING
        found = slopes_at_step(self.setup.oracle_jacobians, self.coordinates, torch.maximum(step, least))
        return found.central, error_bar(self.setup.sigma) / found.step

    def _slopes_at_own_steps(self, elements: Tensor) -> Slopes:
        """Returns these input elements' slopes, each at the finite-difference step that suits it.

        Each is measured only as precisely as an entry of its expected magnitude needs.
        """
        coordinates, expected = self.coordinates[elements], self._local_sizes(elements)
        # Where the backward gives zero, expect this input's typical entry.
        fallback = typical(self.row_max)
        if fallback == 0:
            fallback = _SMALL_SLOPE * largest(self.oracle.y) / float(self.oracle.unit[coordinates].max())
        return self.setup.slopes(coordinates, expected.where(expected > 0, fallback))

    def _left_open(self, slope: Tensor, bar: Tensor) -> Tensor:
        """Returns the elements whose entries these slopes neither confirm nor excuse, the worst first."""
        doubt = (self.analytic - slope).abs_().add_(bar if self.scale else 0.0).amax(1).nan_to_num_(torch.inf)
        is_open = doubt > self.setup.allowed(self.scale)
        # A small entry can be wrong by less than the largest one is allowed.
        rows, outputs, excess = self._disagreements(slice(None), slope, noise_bound(bar))
        for k in _head_and_sample(len(rows), _MOST_REFINED):
            element = int(rows[k])
            if not is_open[element] and self._size_if_suspect(
                element, int(outputs[k]), 0.0, float(excess[k])
            ):
                is_open[element] = True
        order = doubt.argsort(descending=True, stable=True)
        return order[is_open[order]]

    def _local_sizes(self, elements: Tensor | slice) -> Tensor:
        """Returns, for each entry of these elements, the size that its row and its column both reach."""
        return torch.minimum(self.row_max[elements, None], self.column_max)

    def _disagreements(
        self, elements: Tensor | slice, slope: Tensor, bar: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the rows that are off beyond bar and tolerance, worst first, with output and excess."""
        excess = (self.analytic[elements] - slope).abs_().sub_(bar).nan_to_num_(torch.inf, torch.inf, 0.0)
        allowed = self._local_sizes(elements).mul_(self.setup.tolerance).clamp_(min=self.setup.underflow)
        excess, outputs = excess.masked_fill_(excess <= allowed, 0.0).max(1)
        rows = excess.argsort(descending=True, stable=True)[: int(excess.count_nonzero())]
        return rows, outputs[rows], excess[rows]

    def _entry(self, element: int, output: int) -> JacobianEntry:
        return JacobianEntry(self.setup, self.block.start + element, output)

    def _size_if_suspect(self, element: int, output: int, slope: float, error: float) -> float | None:
        """Returns the size of the entries around one, or None if its error is allowed at that size."""
        least = max(float(self.row_max[element].minimum(self.column_max[output])), slope)
        enough = error / self.setup.tolerance
        size = self._entry(element, output).size_around(least, max(self.scale, slope), enough)
        return size if size and error > self.setup.allowed(size) else None

    def _prove_worst(self, elements: Tensor, refined: Slopes) -> tuple[Discrepancy | None, int]:
        """Returns the first error that is proven, or else how many clear disagreements stay unexplained."""
        setup, suspects, doubts = self.setup, [], 0
        found = self._disagreements(elements, refined.value, refined.bar / 2)
        for row, output, excess in zip(*(part.tolist() for part in found), strict=True):
            slope = EntrySlope(*(float(part[row, output]) for part in vars(refined).values()))
            entry = self._entry(element := int(elements[row]), output)
            # Residues are set aside here, lest they use up all the proofs.
            if setup.is_residue(float(self.analytic[element, output]), slope.value, slope.bar, entry.unit):
                self.has_residue = True
            elif math.isfinite(excess) and (
                size := self._size_if_suspect(element, output, abs(slope.value) - slope.bar, excess)
            ):
                suspects.append((entry, size, slope))
        for k in _head_and_sample(len(suspects), _MOST_PROOFS):
            entry, size, slope = suspects[k]
            discrepancy, explained = EntryProof(entry, size).prove(slope)
            if discrepancy.exceeds(setup.max_error):
                return discrepancy, 0
            self.has_residue |= discrepancy.residue
            doubts += not explained and self._stays_in_doubt(discrepancy, slope)
        return None, doubts

    def _stays_in_doubt(self, found: Discrepancy, slope: EntrySlope) -> bool:
        """Whether a slope is clearly off, while the proof's line neither shows that nor rules it out."""
        error, allowed = abs(found.analytic - slope.value), self.setup.allowed(found.scale)
        not_ruled_out = abs(found.slope - found.analytic) + found.bar > error / 2
        # Noise is only estimated, and where a gradient is nothing else, a few entries pass it by chance.
        bound = 2 * slope.bar * (NOISE_MARGIN if self.setup.vanishes[self.index] else 1)
        limit = LIMIT_MARGIN * max(allowed, self.setup.allowed(largest_ordinary(self.row_max)))
        return error - bound > limit and not_ruled_out and found.proven * found.scale <= allowed

    def _check_clearest_entry(self, slope: Tensor, bar: Tensor) -> tuple[Discrepancy | None, float | None]:
        """Measures the resolution at the largest entry among those with the narrowest relative bars."""
        sizes, outputs = slope.abs().nan_to_num_(0.0, 0.0).max(1)
        bars = bar.gather(1, outputs[:, None])[:, 0].nan_to_num(torch.inf)
        share = self.setup.tolerance + NOISE_MARGIN * float((bars / sizes).nan_to_num(torch.inf).min())
        element = int((min(share, 1.0) * sizes - bars).argmax())
        where = element, int(outputs[element])
        unseen = float(((self.analytic[where] - slope[where]).abs() + bars[element]) / sizes[element])
        return check_clearest_entry(self._entry(*where), self.scale, unseen)


def _head_and_sample(count: int, most: int) -> list[int]:
    """Picks the head of a ranking and a sample of the rest, lest kinks crowd out a small common error."""
    if count <= most:
        return list(range(count))
    return [*range(most // 2), *np.linspace(most // 2, count - 1, most // 2).astype(int).tolist()]

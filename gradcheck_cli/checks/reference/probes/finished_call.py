"""Judges a call that has been made already, as in a user's own test, in that process."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from gradcheck_cli.checks.reference.data import Compared
from gradcheck_cli.checks.reference.probes.comparison import ReferenceComparison
from gradcheck_cli.checks.reference.probes.sides import Sides, working_format
from gradcheck_cli.isolation.messages import Place, Point
from gradcheck_cli.isolation.pulse import Pulse
from gradcheck_cli.numerics.rounding import PlainFunction
from gradcheck_cli.ops.flat_op import FlatFunction
from gradcheck_cli.ops.tensors import copies_of


@dataclass(frozen=True)
class FinishedCall:
    plain: FlatFunction  # made of torch's own operators
    tensors: Sequence[Tensor]  # those that require grad are checked
    names: Sequence[str]  # one for each tensor
    cotangents: Sequence[Tensor | None]  # one for each output; None for one that got none
    results: Sequence[Tensor | None]  # the kernel's outputs, and then its gradients; None if not known
    kernel: FlatFunction | None = None  # without it, its own rounding cannot be told from a small fault

    def sides(self) -> Sides:
        count = len(self.cotangents)
        pulled = {at: u for at, u in enumerate(self.cotangents) if u is not None}
        plain = PlainFunction(self.plain, count, list(pulled), Pulse())
        kernel = replace(plain, call=self.kernel or self.plain)
        checked = [name for name, t in zip(self.names, self.tensors, strict=True) if t.requires_grad]
        labels = [
            *((f"output {at}" if count > 1 else "output", None) for at in range(count)),
            *((f"gradient of {name}", Place(name, None)) for name in checked if pulled),
        ]

        def run_kernel(tensors: Sequence[Tensor], cotangents: Sequence[Tensor]) -> list[Tensor]:
            return kernel.results(tensors, copies_of(cotangents))  # it may write into them

        rerun = run_kernel if self.kernel else None
        return Sides(plain, self.tensors, list(pulled.values()), self.results, labels, rerun)


def compare_call(call: FinishedCall, point: Point, max_error: float) -> Compared:
    """Returns a reading of each known result. Raises what the plain version raises in float64."""
    sides = replace(call.sides(), max_error=max_error, seed=point.seed)
    pulled = [call.results[at] for at in sides.plain.pulled]
    involved = [*(t for t in call.tensors if t.requires_grad), *(t for t in pulled if t is not None)]
    return ReferenceComparison(point).of(sides, sides.error_bars(working_format(involved)))

"""Compares the backward with finite differences of the forward. This is the part that runs in a worker.

Start at `measure.py`. The op is seen as y = f(x), with all inputs and all outputs flattened into one vector
each. The words used throughout:

- entry: one number of the Jacobian, dy[output] / dx[coordinate].
- analytic: an entry as the backward gives it. slope: as finite differences of the forward give it.
- bar: an error bar, the ± on a slope. sigma: the standard deviation of the forward's rounding noise.
- scale: the size of the entries around one entry. Its error is judged relative to that.
- oracle: the forward whose slopes count as the truth. It is the op's own, or a matching one in float64.
- kink: a point with no derivative, such as relu's zero or a tie in max.
- u: a cotangent (grad_output) for all outputs. unit: the typical size of an input element.
"""

from gradcheck_cli.checks.derivative.probes.conventions import find_conventions
from gradcheck_cli.checks.derivative.probes.measure import measure_derivative
from gradcheck_cli.checks.derivative.probes.wider import find_wider_forward

PROBES = (find_wider_forward, measure_derivative, find_conventions)

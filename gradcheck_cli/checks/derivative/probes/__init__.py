"""Holds the backward to finite differences of the forward. This is the part that runs in a worker.

Start at `measure.py`. The words used throughout:

- entry: one number of the Jacobian, d(output element) / d(input element). `coordinate` and `output` index it.
- analytic: what the backward gives. slope: what finite differences of the forward give.
- bar: an error bar, the ± on a slope. sigma: the standard deviation of the forward's rounding noise.
- oracle: the forward whose slopes count as the truth. It is the op's own, or a matching one in float64.
- u: a cotangent (grad_output) for all outputs. unit: the typical size of an input element.
"""

from gradcheck_cli.checks.derivative.probes.conventions import find_conventions
from gradcheck_cli.checks.derivative.probes.measure import measure_derivative
from gradcheck_cli.checks.derivative.probes.wider import find_wider_forward

PROBES = (find_wider_forward, measure_derivative, find_conventions)

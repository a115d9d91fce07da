"""What runs in a worker."""

from gradcheck_cli.checks.derivative.probes.conventions import find_conventions
from gradcheck_cli.checks.derivative.probes.measure import measure_derivative
from gradcheck_cli.checks.derivative.probes.witness import find_wider_forward

PROBES = (find_wider_forward, measure_derivative, find_conventions)

"""What runs in a worker."""

from gradcheck_cli.checks.derivative.probes.conventions import find_conventions
from gradcheck_cli.checks.derivative.probes.measure import measure_derivative

PROBES = (measure_derivative, find_conventions)

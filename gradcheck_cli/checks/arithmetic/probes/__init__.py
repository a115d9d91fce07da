"""What runs in a worker."""

from gradcheck_cli.checks.arithmetic.probes.witness import find_wider_forward

PROBES = (find_wider_forward,)

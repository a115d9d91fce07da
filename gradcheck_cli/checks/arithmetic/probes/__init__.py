"""What runs in a worker."""

from gradcheck_cli.checks.arithmetic.probes.witness import find_witnesses

PROBES = (find_witnesses,)

"""Finds the axes along which the inputs can be repeated, and calls the op as they grow."""

from gradcheck_cli.checks.large.probes.axes import find_axes
from gradcheck_cli.checks.large.probes.sizes import try_sizes

PROBES = (find_axes, try_sizes)

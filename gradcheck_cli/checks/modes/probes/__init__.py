"""Calls the op in each of a mode's ways, and compares the results with eager mode's."""

from gradcheck_cli.checks.modes.probes.runner import find_own_autocast, try_mode

PROBES = (try_mode, find_own_autocast)

"""What runs in a worker."""

from gradcheck_cli.checks.memory.probes.sweep import run_setup, sweep_memory

PROBES = (run_setup, sweep_memory)

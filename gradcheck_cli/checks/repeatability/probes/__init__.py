"""What runs in a worker."""

from gradcheck_cli.checks.repeatability.probes.origin import find_origin
from gradcheck_cli.checks.repeatability.probes.repeat import repeat_calls, trace

PROBES = (find_origin, repeat_calls, trace)

"""Holds a kernel's outputs and gradients to those of a plain-torch version. This runs in a worker.

Start at `comparison.py`. The words used throughout:

- results: the outputs, and then the gradients. pulled: the outputs that get a cotangent.
- truth: the plain version's results in float64. native: its results in the kernel's own dtypes.
- bar: the error bar of each entry, from runs of the plain version that round every step.
- bias: a relative error that many entries share.
"""

from gradcheck_cli.checks.reference.probes.pair import compare
from gradcheck_cli.checks.reference.probes.soundness import check_reference
from gradcheck_cli.checks.reference.probes.tolerances import try_tolerances

PROBES = (compare, check_reference, try_tolerances)

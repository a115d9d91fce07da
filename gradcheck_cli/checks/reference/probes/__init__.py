from gradcheck_cli.checks.reference.probes.compare import compare
from gradcheck_cli.checks.reference.probes.soundness import check_reference
from gradcheck_cli.checks.reference.probes.tolerances import try_tolerances

PROBES = (compare, check_reference, try_tolerances)

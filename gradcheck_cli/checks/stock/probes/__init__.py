"""What runs in a worker."""

from gradcheck_cli.checks.stock.probes.anatomy import dissect_failures, measure_step_curve
from gradcheck_cli.checks.stock.probes.engine import judge_trials, try_cuda_graph
from gradcheck_cli.checks.stock.probes.margins import measure_margins
from gradcheck_cli.checks.stock.probes.trial import repeats_under, run_printed_call, run_stock
from gradcheck_cli.checks.stock.probes.unstored import read_unstored, takes_undefined

PROBES = (
    dissect_failures,
    measure_step_curve,
    judge_trials,
    try_cuda_graph,
    measure_margins,
    repeats_under,
    run_stock,
    run_printed_call,
    read_unstored,
    takes_undefined,
)

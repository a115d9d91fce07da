"""Timings that are taken inside one process, with torch imported and the op compiled."""

import time
import warnings
from dataclasses import replace

import torch
from torch.autograd.gradcheck import GradcheckError

from gradcheck_cli.checks.stock.data import JudgeTrials, RunStock, TryCudaGraph
from gradcheck_cli.checks.stock.probes.engine import judge_trials, try_cuda_graph
from gradcheck_cli.checks.stock.probes.trial import run_stock
from gradcheck_cli.isolation.messages import Assignment, Point
from gradcheck_cli.numerics.kept import cached_jacobians
from gradcheck_cli.ops.load import open_source
from gradcheck_cli.ops.worker_state import WorkerState

warnings.simplefilter("ignore")


def timed(work, device):
    started = time.perf_counter()
    result = work()
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - started, result


def stock_outcome(plan, make_flat_op, dtype, setting, seed, **options):
    flat = make_flat_op(dtype, plan.device, plan.swept_choices()[0], seed)
    try:
        torch.autograd.gradcheck(flat.call, flat.tensors, **vars(setting), **options)
    except GradcheckError as error:
        return "not-reentrant" if "not reentrant" in str(error) else "mismatch"
    return "pass"


def loop_stock(plan, most_trials=None):
    """Seconds for all of the plan's trials, scaled up if only some were run, and the outcomes of those."""
    make_flat_op = open_source(plan.source)
    kinds = [(dtype, setting) for setting in plan.settings for dtype in plan.dtypes]
    # In this order any first few trials are spread evenly over dtypes, settings and seeds.
    trials = [
        (*kind, plan.seeds[(lap + position) % plan.repeats])
        for lap in range(plan.repeats)
        for position, kind in enumerate(kinds)
    ]
    chosen = trials[:most_trials]
    for dtype in plan.dtypes:  # so that compiling and lazy imports are not scaled up with the trials
        flat = make_flat_op(dtype, plan.device, plan.swept_choices()[0], 0)
        output = flat.call(*flat.tensors)[0]
        output.backward(torch.ones_like(output))
    seconds, outcomes = timed(lambda: {t: stock_outcome(plan, make_flat_op, *t) for t in chosen}, plan.device)
    return seconds * len(trials) / len(chosen), outcomes


def fast_mode_outcome(plan):
    return stock_outcome(plan, open_source(plan.source), plan.dtypes[0], plan.settings[0], 0, fast_mode=True)


def _points(plan, dtype):
    """A bench that has captured nothing yet, and the points as a run would set them up."""
    point = Point(1, dtype, plan.seed, plan.swept_choices()[0]).executed(threaded=False, batching="vmap")
    assignment = Assignment(plan.source, plan.device)
    cuda_graph = plan.device == "cuda" and try_cuda_graph(WorkerState(assignment), TryCudaGraph(point))
    return WorkerState(assignment), [
        replace(point, seed=seed).executed(threaded=False, batching="graph" if cuda_graph else "vmap")
        for seed in plan.seeds
    ]


def run_engine(plan):
    """Seconds for the trials alone, capture and close calls included, and their outcomes."""
    (dtype,), (setting,) = plan.dtypes, plan.settings
    worker, points = _points(plan, dtype)

    def judge(point):
        (result,) = judge_trials(
            worker, JudgeTrials(point, (setting,), repeats_exactly=not setting.nondet_tol)
        )
        return (result or run_stock(worker, RunStock(point, setting))).outcome

    judge(replace(points[0], seed=-1))  # CUDA loads each of torch's kernels on its first use
    worker.kept.clear()
    return timed(lambda: {(dtype, setting, point.seed): judge(point) for point in points}, plan.device)


def floor(plan):
    """Seconds for the op calls that the trials cannot do without, by the quickest path, and nothing else."""
    total = 0.0
    for dtype in plan.dtypes:
        worker, points = _points(plan, dtype)
        jacobians = cached_jacobians(worker, points[0])
        vector_op = jacobians.vector_op
        inputs = torch.arange(len(vector_op.x), device=vector_op.device).repeat_interleave(2)
        outputs = torch.arange(len(vector_op.y), device=vector_op.device).repeat(2)

        def calls(jacobians=jacobians, inputs=inputs, outputs=outputs):
            jacobians.forward.evaluator.shifted(inputs, jacobians.vector_op.x[inputs])
            jacobians.backward.evaluator.rows(outputs)

        total += min(timed(calls, plan.device)[0] for _ in range(2)) * plan.repeats
    return total, len(vector_op.x)

"""Timings that are taken inside one process, with torch imported and the op compiled."""

import time
import warnings
from dataclasses import replace

import torch
from torch.autograd.gradcheck import GradcheckError

from gradcheck_cli.evidence.base import Assignment, Point
from gradcheck_cli.evidence.trials import JudgeTrials, RunStock, TryReplay
from gradcheck_cli.ops.load import open_source
from gradcheck_cli.probes.bench import Bench
from gradcheck_cli.probes.engine import judge_trials
from gradcheck_cli.probes.measured import measured, try_replay
from gradcheck_cli.probes.stock import run_stock

warnings.simplefilter("ignore")


def timed(work, device):
    started = time.perf_counter()
    result = work()
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - started, result


def stock_outcome(plan, make_case, dtype, setting, seed, **options):
    case = make_case(dtype, plan.device, plan.swept_choices()[0], seed)
    try:
        torch.autograd.gradcheck(case.call, case.tensors, **vars(setting), **options)
    except GradcheckError as error:
        return "not-reentrant" if "not reentrant" in str(error) else "mismatch"
    return "pass"


def loop_stock(plan, most_trials=None):
    """Seconds for all of the plan's trials, scaled up if only some were run, and the outcomes of those."""
    make_case = open_source(plan.source)
    kinds = [(dtype, setting) for setting in plan.settings for dtype in plan.dtypes]
    # In this order any first few trials are spread evenly over dtypes, settings and seeds.
    trials = [
        (*kind, plan.seeds[(lap + position) % plan.repeats])
        for lap in range(plan.repeats)
        for position, kind in enumerate(kinds)
    ]
    chosen = trials[:most_trials]
    for dtype in plan.dtypes:  # so that compiling and lazy imports are not scaled up with the trials
        case = make_case(dtype, plan.device, plan.swept_choices()[0], 0)
        output = case.call(*case.tensors)[0]
        output.backward(torch.ones_like(output))
    seconds, outcomes = timed(lambda: {t: stock_outcome(plan, make_case, *t) for t in chosen}, plan.device)
    return seconds * len(trials) / len(chosen), outcomes


def fast_mode_outcome(plan):
    return stock_outcome(plan, open_source(plan.source), plan.dtypes[0], plan.settings[0], 0, fast_mode=True)


def _points(plan, dtype):
    """A bench that has captured nothing yet, and the points as a run would set them up."""
    point = Point("gradcheck", dtype, plan.seed, plan.swept_choices()[0], threaded=False)
    assignment = Assignment(plan.source, plan.device)
    replayed = plan.device == "cuda" and try_replay(Bench(assignment), TryReplay(point))
    return Bench(assignment), [replace(point, seed=seed, replayed=replayed) for seed in plan.seeds]


def run_engine(plan):
    """Seconds for the trials alone, capture and close calls included, and their outcomes."""
    (dtype,), (setting,) = plan.dtypes, plan.settings
    bench, points = _points(plan, dtype)

    def judge(point):
        (result,) = judge_trials(bench, JudgeTrials(point, (setting,), steady=not setting.nondet_tol))
        return (result or run_stock(bench, RunStock(point, setting))).outcome

    judge(replace(points[0], seed=-1))  # CUDA loads each of torch's kernels on its first use
    bench.kept.clear()
    return timed(lambda: {(dtype, setting, point.seed): judge(point) for point in points}, plan.device)


def floor(plan):
    """Seconds for the op calls that the trials cannot do without, by the quickest path, and nothing else."""
    total = 0.0
    for dtype in plan.dtypes:
        bench, points = _points(plan, dtype)
        jacobians = measured(bench, points[0], batched=True)
        surface = jacobians.surface
        inputs = torch.arange(len(surface.x), device=surface.device).repeat_interleave(2)
        outputs = torch.arange(len(surface.y), device=surface.device).repeat(2)

        def calls(jacobians=jacobians, inputs=inputs, outputs=outputs):
            jacobians.forward.evaluator.shifted(inputs, jacobians.surface.x[inputs])
            jacobians.backward.evaluator.rows(outputs)

        total += min(timed(calls, plan.device)[0] for _ in range(2)) * plan.repeats
    return total, len(surface.x)

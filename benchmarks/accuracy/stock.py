"""Runs torch's own checks on a suite's ops, as a user's test would."""

import itertools
import multiprocessing
import warnings
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import asdict, replace

import torch

# Autograd imports this on first use, which would cost a second in every fork.
import torch.fx.experimental.symbolic_shapes
from suites import Answer
from torch.autograd.gradcheck import GradcheckError

from gradcheck_cli.ops.load import open_source
from gradcheck_cli.plans.plan import Setting

LOOSE = Setting(eps=1e-3, atol=1e-2, rtol=1e-2, nondet_tol=1e-5)


def in_fresh_process(function, plan, if_it_crashes):
    """An op may crash, and may keep state that the next run must not see."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        try:
            return process.submit(function, plan).result()
        except BrokenProcessPool:
            return if_it_crashes


def trials(plan):
    """Yields the check's name, the case and the setting of each trial."""
    make_case = open_source(plan.source)
    device = "cpu" if plan.device == "auto" else plan.device
    for check, dtype, setting, params, seed in itertools.product(
        plan.checks, plan.dtypes, plan.settings, plan.swept_choices(), plan.seeds
    ):
        yield check, make_case(dtype, device, params, seed), setting


def stock_answer(plan, **options):
    """What the first failing trial's message says, taken at its word."""
    warnings.simplefilter("ignore")
    try:
        for check, case, setting in trials(plan):
            getattr(torch.autograd, check)(case.call, case.tensors, **asdict(setting), **options)
    except GradcheckError as error:
        return Answer("nondeterminism" if "not reentrant" in str(error) else "wrong-gradient", defect=True)
    except Exception:
        return Answer("error", defect=None)
    return Answer("pass", defect=False)


def fast_mode_answer(plan):
    return stock_answer(plan, fast_mode=True)


def retry_answer(plan):
    """A failure is excused if float64 at torch's defaults, or else a loose setting, passes."""
    first = stock_answer(plan)
    if first.verdict == "pass":
        return first
    wide = {"complex128" if "complex" in dtype else "float64" for dtype in plan.dtypes}
    retries = replace(plan, dtypes=tuple(wide), settings=(Setting(),)), replace(plan, settings=(LOOSE,))
    if any(stock_answer(retry).verdict == "pass" for retry in retries):
        return Answer("nondeterminism" if first.verdict == "nondeterminism" else "precision", defect=False)
    return first

"""Times gradcheck-doctor beside stock gradcheck. Ops that need a GPU are left out without one."""

import argparse
import functools
import os
import re
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"  # read when torch is imported

import inside
import outside
import torch
from outside import describe_machine, label, print_row

from gradcheck_cli.plans.plan import Setting
from gradcheck_cli.spec import Overrides, load_specs
from gradcheck_cli.system.environment import CONFIGS_DIR

SPEC = Path(__file__).resolve().with_name("spec.yaml")

start_up_seconds = functools.cache(outside.start_up_seconds)


def print_comparison(plan, seconds, outcomes, stock_seconds, stock_outcomes):
    floor, inputs = inside.floor(plan)
    same = sum(outcomes[trial] == outcome for trial, outcome in stock_outcomes.items())
    print_row(
        plan.name,
        f"{inputs:,} inputs",
        f"stock {stock_seconds:.3g} s",
        f"ours {seconds:.3g} s",
        f"{stock_seconds / seconds:.1f}×",
        f"floor {floor:.3g} s",
        f"{same} of {len(stock_outcomes)} outcomes the same",
    )


def engine_row(plan, stock_trials):
    print_comparison(plan, *inside.run_engine(plan), *inside.loop_stock(plan, stock_trials))


def sweep_row(plan, stock_trials):
    jobs = ("--jobs", "1") if plan.device == "cpu" else ()
    usage, report = outside.run_doctor(SPEC, "--only", plan.name, *jobs)
    outcomes = {
        (t["dtype"], Setting(t["eps"], t["atol"], t["rtol"], t["nondet_tol"]), t["seed"]): t["outcome"]
        for t in report["ops"][0]["trials"]
    }
    stock_seconds, stock_outcomes = inside.loop_stock(plan, stock_trials)
    print_comparison(
        plan, usage.seconds, outcomes, stock_seconds + start_up_seconds(plan.device), stock_outcomes
    )


def size_row(plan, stock_trials):
    usage, report = outside.run_doctor(SPEC, "--only", plan.name, memory=True)
    (op,) = report["ops"]
    element = op["findings"][0]["element"] if op["findings"] else None
    print_row(
        plan.name,
        f"{label(op)} at {element}" if element else label(op),
        f"{usage.seconds:.3g} s",
        f"{usage.host_bytes / 1e9:.1f} GB host",
        f"{usage.gpu_bytes / 1e9:.1f} GB GPU",
        *([f"fast_mode: {inside.fast_mode_outcome(plan)}"] if element else []),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="?", default="", help="a regular expression; default: every row")
    parser.add_argument("--stock-trials", type=int, metavar="N", help="time N of stock's trials and scale up")
    options = parser.parse_args()

    print(f"{describe_machine()}\n")
    rows = {"engine": engine_row, "sweep": sweep_row, "size": size_row}
    for plan in load_specs([SPEC], Overrides()):
        if re.search(options.rows, plan.name) and (plan.device == "cpu" or torch.cuda.is_available()):
            rows[plan.name.partition("-")[0]](plan, options.stock_trials)
    if re.search(options.rows, "demo"):
        usage, report = outside.run_doctor(CONFIGS_DIR / "demo.yaml")
        print_row("demo", f"exit code {report['exit_code']}", f"{usage.seconds:.3g} s")


if __name__ == "__main__":
    main()

"""Prints the memory benchmark's table: python benchmarks/memory/score.py [--jobs N]

Exits with 1 if a bug is missed or a twin is blamed. Ops that need a GPU are left out without one.
"""

import argparse
import re
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from gradcheck_cli.checks.memory.inquiry import check_memory
from gradcheck_cli.isolation.fork_server import ForkServer
from gradcheck_cli.isolation.messages import Assignment, Point
from gradcheck_cli.isolation.op_workers import OpWorkers
from gradcheck_cli.native.sanitizer import find_sanitizer
from gradcheck_cli.results.model import label
from gradcheck_cli.session import run_plans
from gradcheck_cli.spec import Overrides, load_specs

FOLDER = Path(__file__).resolve().parent
SANITIZER = find_sanitizer()


def run_stock(plan, *wrapper):
    command = [*wrapper, sys.executable, str(FOLDER / "stock.py"), plan.name]
    return subprocess.run(command, capture_output=True, text=True, errors="replace")


def stock_gradcheck(plan):
    run = run_stock(plan)
    outcome = re.search(r"^outcome: (.+)", run.stdout, re.MULTILINE)
    if run.returncode < 0 or "CUDA error" in run.stderr:
        return "crashes"
    if not outcome:
        raise RuntimeError(f"stock gradcheck did not run on {plan.name}:\n{run.stderr}")
    return outcome[1]


def default_sanitizer(plan):
    if plan.device == "cpu" or not SANITIZER:
        return "n/a"
    output = run_stock(plan, SANITIZER).stdout
    if re.search(r"^=+ Invalid ", output, re.MULTILINE):
        return "reports it"
    return "silent" if "ERROR SUMMARY: 0 errors" in output else "did not run"


def probe_seconds(plans):
    """For each device, how long one clean check takes in a new worker, one at a time and once compiled."""
    fork_server, seconds = ForkServer(), {}
    for plan in [plans[0], *plans]:
        workers = OpWorkers(fork_server, Assignment(plan.source, plan.device), plan.timeout)
        began = time.perf_counter()
        check_memory(workers, Point(1, "float64", plan.seed))
        seconds.setdefault(plan.device, {})[plan.name] = time.perf_counter() - began
    fork_server.close()
    return {device: list(times.values()) for device, times in seconds.items()}


def print_row(*cells):
    print("|", " | ".join(cells), "|")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=1)
    jobs = parser.parse_args().jobs

    plans = load_specs([FOLDER / "spec.yaml"], Overrides())
    run = run_plans(plans, jobs=jobs)
    ours = {result.name: result for result in run.ops if result.verdict != "skipped"}
    plans = [plan for plan in plans if plan.name in ours]
    bugs = [plan for plan in plans if plan.expect != "pass"]
    twins = [plan for plan in plans if plan.expect == "pass"]
    with ThreadPoolExecutor(jobs) as pool:
        stock, sanitized = (
            dict(zip(ours, pool.map(tool, plans), strict=True))
            for tool in (stock_gradcheck, default_sanitizer)
        )

    print_row("Bug", "gradcheck-doctor", "Line", "Stock gradcheck", "Default compute-sanitizer")
    print_row(*["---"] * 5)
    for plan in bugs:
        result = ours[plan.name]
        location = result.findings[0].location if result.findings else None
        print_row(plan.name, label(result), Path(location or "").name, stock[plan.name], sanitized[plan.name])
    for title, group in (("Bugs flagged", bugs), ("Twins blamed", twins)):
        names = [plan.name for plan in group]
        seen = [sanitized[name] for name in names if sanitized[name] != "n/a"]
        print_row(
            f"**{title}**",
            f"{sum(bool(ours[name].defect) for name in names)} of {len(names)}",
            "",
            f"{sum(stock[name] != 'passes' for name in names)} of {len(names)}",
            f"{seen.count('reports it')} of {len(seen)}",
        )

    print(f"\n{', '.join(f'{key} {value}' for key, value in run.environment.items())}")
    for device, times in probe_seconds(twins).items():
        print(
            f"One clean check on {device}: median {statistics.median(times):.2f} s, most {max(times):.2f} s"
        )
    wrong = [plan for plan in plans if label(ours[plan.name]) != plan.expect]
    for plan in wrong:
        print(f"{plan.name}: expected {plan.expect}, got {label(ours[plan.name])}")
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())

"""Times a whole diagnosis at one seed beside a script that makes one stock check. Both include start-up."""

import argparse
import re
import subprocess
import sys
import time
from pathlib import Path

import outside
from outside import describe_machine, label, print_row

from gradcheck_cli.ops.load import open_source
from gradcheck_cli.plans.cost import Cost
from gradcheck_cli.spec import Overrides, load_specs

SPEC = Path(__file__).resolve().with_name("everyday.yaml")
STOCK_PATIENCE = 30  # seconds
STOCK_ENTRIES = 2**26  # past this, its Jacobians take many gigabytes


def flat_op(plan):
    return open_source(plan.source)(plan.dtypes[0], "cpu", plan.swept_choices()[0], plan.seed)


def cost_of(plan):
    flat = flat_op(plan)
    inputs = sum(tensor.numel() for tensor in flat.tensors if tensor.requires_grad)
    return Cost(inputs, sum(output.numel() for output in flat.call(*flat.tensors)))


def stock_seconds(plan):
    """None if it takes longer than STOCK_PATIENCE."""
    started = time.perf_counter()
    command = [sys.executable, "-W", "ignore", Path(__file__).with_name("by_hand.py"), SPEC, plan.name]
    try:
        subprocess.run(command, timeout=STOCK_PATIENCE, check=True, stdout=subprocess.DEVNULL)
    except subprocess.TimeoutExpired:
        return None
    return time.perf_counter() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="?", default="", help="a regular expression; default: every row")
    rows = parser.parse_args().rows
    print(f"{describe_machine()}\n")
    print_row("Op", "Inputs", "Method", "Verdict", "Stock", "Ours", "Ratio", "Memory")
    for plan in load_specs([SPEC], Overrides()):
        if not re.search(rows, plan.name):
            continue
        cost = cost_of(plan)
        fits = cost.entries <= STOCK_ENTRIES
        stock = stock_seconds(plan) if fits else None
        usage, report = outside.run_doctor(SPEC, "--only", plan.name)
        peak = outside.run_doctor(SPEC, "--only", plan.name, memory=True)[0].host_bytes
        print_row(
            f"`{plan.name}`",
            f"{cost.inputs:,}",
            cost.method,
            f"`{label(report['ops'][0])}`",
            f"{stock:.1f} s" if stock else f"over {STOCK_PATIENCE} s" if fits else "too large",
            f"{usage.seconds:.1f} s",
            f"{usage.seconds / stock:.1f}×" if stock else "",
            f"{peak / 1e9:.1f} GB",
        )


if __name__ == "__main__":
    main()

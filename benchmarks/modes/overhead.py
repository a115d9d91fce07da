"""Measures what the modes other than compile add to a whole run. Exits with 1 if that is over half."""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

BENCHMARKS = Path(__file__).parents[1]
SPECS = [BENCHMARKS / "speed" / "everyday.yaml", BENCHMARKS / "accuracy" / "modern" / "spec.yaml"]
MODES = "forward,vmap,autocast,checkpoint"
MOST_ADDED = 0.5


def run(spec, *flags):
    """Returns the run's seconds, and its ops' results."""
    command = [sys.executable, "-m", "gradcheck_cli", "run", spec, "--jobs", "1", "--json", "-", *flags]
    started = time.monotonic()
    report = subprocess.run(command, capture_output=True).stdout
    return time.monotonic() - started, json.loads(report)["ops"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("specs", nargs="*", type=Path, default=SPECS, help="these must name no modes")
    shares = []
    print("| Spec | Ops that reached the modes | Without, s | With, s | Added |\n|---|---|---|---|---|")
    for spec in parser.parse_args().specs:
        (without, _), (with_modes, ops) = run(spec), run(spec, "--modes", MODES)
        reached = sum(not set(MODES.split(",")).isdisjoint(op["checked"]) for op in ops)
        shares.append(with_modes / without - 1)
        name = f"{spec.resolve().parent.name}/{spec.name}"
        print(f"| {name} | {reached} of {len(ops)} | {without:.1f} | {with_modes:.1f} | {shares[-1]:.0%} |")
    return int(max(shares) > MOST_ADDED)


if __name__ == "__main__":
    sys.exit(main())

"""Compares the verdicts, causes and trial outcomes of the CPU benchmarks with those in pinned.json.

Run it after a change that should alter no result. It exits with 1 on a difference.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

FOLDER = Path(__file__).resolve().parent
PINNED = FOLDER / "pinned.json"
SUITES = ("accuracy/development", "accuracy/holdout", "accuracy/modern", "memory")


def results_in(report):
    """For each op that ran, its findings' verdicts and causes, and then its trials' outcomes."""
    return {
        op["name"]: "; ".join(
            [
                " ".join("/".join(filter(None, (f["verdict"], f["cause"]))) for f in op["findings"] or [op]),
                " ".join(trial["outcome"] for trial in op["trials"]),
            ]
        )
        for op in report["ops"]
        if op["verdict"] != "skipped"
    }


def run(suite):
    spec = FOLDER / suite / "spec.yaml"
    command = [sys.executable, "-m", "gradcheck_cli", "run", spec, "--device", "cpu", "--json", "-"]
    return results_in(json.loads(subprocess.run(command, stdout=subprocess.PIPE).stdout))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", default=SUITES, help=f"default: {' '.join(SUITES)}")
    parser.add_argument("--update", action="store_true", help="pin today's results")
    options = parser.parse_args()
    pinned, differences = json.loads(PINNED.read_bytes()), 0
    for suite in options.suites:
        before, pinned[suite] = pinned.get(suite, {}), run(suite)
        for name in before | pinned[suite]:
            if before.get(name) != pinned[suite].get(name):
                differences += 1
                print(f"{suite}/{name}\n  pinned: {before.get(name)}\n  now:    {pinned[suite].get(name)}")
    print(f"{differences} differences")
    if options.update:
        PINNED.write_text(json.dumps(pinned, indent=1) + "\n")
    return 1 if differences and not options.update else 0


if __name__ == "__main__":
    sys.exit(main())

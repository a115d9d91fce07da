"""Compares each CPU benchmark op's verdict and cause with pinned.json, and exits with 1 on a difference.

A race needs threads to meet, so an op that differs is run again, and counts only if it differs each time.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import yaml

FOLDER = Path(__file__).resolve().parent
PINNED = FOLDER / "pinned.json"
SUITES = (
    "accuracy/development",
    "accuracy/holdout",
    "accuracy/modern",
    "reference/suite",
    "modes/suite",
    "memory",
)
RETRIES = 2


def label(finding):
    return "/".join(filter(None, (finding["verdict"], finding["cause"])))


def result_of(op, at_fault):
    """The verdict and cause, with the input blamed if the suite names one; lesser findings; the trials."""
    blamed = f":{op['findings'][0]['input']}" if op["findings"] and op["name"] in at_fault else ""
    findings = " ".join([label(op) + blamed, *map(label, op["findings"][1:])])
    return f"{findings}; {' '.join(trial['outcome'] for trial in op['trials'])}"


def results_in(report, spec):
    at_fault = yaml.safe_load(spec.read_bytes()).get("x-at-fault", {})
    return {op["name"]: result_of(op, at_fault) for op in report["ops"] if op["verdict"] != "skipped"}


def verdict_in(result):
    return result.partition(";")[0].partition(" ")[0]


def run(suite, only=()):
    spec = FOLDER / suite / "spec.yaml"
    command = [sys.executable, "-m", "gradcheck_cli", "run", spec, "--device", "cpu", "--json", "-"]
    done = subprocess.run([*command, *(f"--only={name}" for name in only)], stdout=subprocess.PIPE)
    return results_in(
        json.loads(done.stdout or sys.exit(f"gradcheck-doctor gave no report for {spec}")), spec
    )


def differing(pinned, now, compared):
    return [name for name in pinned | now if compared(pinned.get(name, "")) != compared(now.get(name, ""))]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", default=SUITES, help=f"default: {' '.join(SUITES)}")
    parser.add_argument("--update", action="store_true", help="pin today's results")
    parser.add_argument(
        "--trials", action="store_true", help="also compare lesser findings and trials, which vary by machine"
    )
    options = parser.parse_args()
    compared = str if options.trials else verdict_in
    pinned, total, failed = json.loads(PINNED.read_bytes()), 0, 0
    for suite in options.suites:
        before, now = pinned.get(suite, {}), run(suite)
        for _ in range(RETRIES):
            if again := [name for name in differing(before, now, compared) if name in before and name in now]:
                print(f"{suite}: running again {', '.join(f'{n} ({verdict_in(now[n])})' for n in again)}")
                now |= run(suite, again)
        for name in differing(before, now, compared):
            failed += 1
            print(f"{suite}/{name}\n  pinned: {before.get(name)}\n  now:    {now.get(name)}")
        pinned[suite], total = now, total + len(before | now)
    print(f"{total - failed} passed, {failed} failed")
    if options.update:
        PINNED.write_text(json.dumps(pinned, indent=1) + "\n")
    return 1 if failed and not options.update else 0


if __name__ == "__main__":
    sys.exit(main())

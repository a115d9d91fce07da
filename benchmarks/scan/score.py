"""Scores `scan` beside torch's anomaly mode on whole training scripts. Exits with 1 if scan gets any wrong.

A faulty script counts as found only with one of its answer's verdicts at one of its lines. Anomaly mode gives
no verdict, so it need only raise. A healthy script must exit with 0.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "accuracy"))
from suites import print_table, share

SCRIPTS = Path(__file__).parent / "scripts"
UNDER_ANOMALY_MODE = (
    "import runpy, sys, torch; torch.set_anomaly_enabled(True); del sys.argv[0]; "
    "runpy.run_path(sys.argv[0], run_name='__main__')"
)


def timed(*arguments):
    """Returns the ended process and its wall seconds."""
    start = time.monotonic()
    done = subprocess.run([sys.executable, *arguments], cwd=SCRIPTS, capture_output=True, text=True)
    return done, time.monotonic() - start


def outcome_of(report, answer):
    if not answer["defect"]:
        return {0: "cleared", 1: "BLAMED"}.get(report["exit_code"], "UNSETTLED")
    defects = [finding for op in report["ops"] for finding in op["findings"] if finding["defect"]]
    if not defects:
        return "MISSED" if report["exit_code"] == 0 else "UNSETTLED"
    placed = [finding for finding in defects if Path(finding["location"] or "").name in answer["lines"]]
    if not placed:
        return "WRONG LINE"
    return "found" if any(finding["verdict"] in answer["verdicts"] for finding in placed) else "WRONG VERDICT"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="the scripts to score; all by default")
    parser.add_argument("--no-anomaly", action="store_true", help="leave anomaly mode out")
    parser.add_argument("--reports", type=Path, help="a folder for each scan's JSON")
    options = parser.parse_args()
    answers = json.loads((SCRIPTS / "answers.json").read_text())["scripts"]
    answers = {name: answers[name] for name in options.names or answers}
    outcomes, raised, seconds = {}, {}, []
    for name, answer in answers.items():
        done, wall = timed("-m", "gradcheck_cli", "scan", "--json=-", name)
        if options.reports:
            (options.reports / name).with_suffix(".json").write_text(done.stdout)
        outcomes[name] = outcome_of(json.loads(done.stdout), answer)
        seconds.append(wall)
        if not options.no_anomaly:
            raised[name] = timed("-c", UNDER_ANOMALY_MODE, name)[0].returncode != 0
        anomaly = "anomaly mode raises" if raised.get(name) else ""
        print(f"{name:28}{outcomes[name]:15}{wall:5.1f} s  {anomaly}", flush=True)
    faulty = [name for name in answers if answers[name]["defect"]]
    healthy = [name for name in answers if name not in faulty]
    found, cleared = (share(outcomes[name].islower() for name in names) for names in (faulty, healthy))
    rows = [["scan", found, cleared]]
    if raised:
        rows.append(["anomaly mode", share(raised[n] for n in faulty), share(not raised[n] for n in healthy)])
    print_table(["", "Faulty found", "Healthy cleared"], rows)
    print(f"Seconds for a scan: median {statistics.median(seconds):.1f}, most {max(seconds):.1f}")
    sys.exit(not all(outcome.islower() for outcome in outcomes.values()))


if __name__ == "__main__":
    main()

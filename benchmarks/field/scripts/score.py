"""Scores `scan` on training scripts that use released packages. Exits with 1 if it gets any wrong.

Install requirements.txt first. Each script is healthy, and has one fault with --faulty. A fault counts as
found if the scan exits with 1 and a defect holds one of the answer's words. A healthy one must exit with 0.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).parent
LAUNCHER = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]


def environment_with(release):
    """A fault that lies in a release needs that release alone, in a folder of its own."""
    if not release:
        return os.environ
    folder = Path(tempfile.gettempdir(), "gradcheck-doctor-field", release)
    if not folder.exists():
        install = ["-m", "pip", "install", "--quiet", "--no-deps", "--target", folder, release]
        subprocess.run([sys.executable, *install], check=True)
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    }


def scan(script, answer, *, is_faulty):
    words = [*answer.get("flags", ()), *(LAUNCHER if answer.get("ranks") else ()), str(script)]
    command = [sys.executable, "-m", "gradcheck_cli", "scan", "--json=-", *words, *["--faulty"][:is_faulty]]
    release = answer.get("releases", {}).get("faulty" if is_faulty else "healthy")
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run(
            command, cwd=folder, env=environment_with(release), capture_output=True, text=True
        )
    return json.loads(done.stdout)


def outcome_of(report, answer, *, is_faulty):
    if not is_faulty:
        return {0: "cleared", 1: "BLAMED"}.get(report["exit_code"], "UNSETTLED")
    defects = json.dumps([found for op in report["ops"] for found in op["findings"] if found["defect"]])
    if report["exit_code"] != 1:
        return "UNSETTLED" if report["exit_code"] else "MISSED"
    return "found" if any(word in defects for word in answer["words"]) else "MISPLACED"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="score only the scripts whose path holds one of these")
    parser.add_argument("--reports", type=Path, help="a folder for each scan's JSON")
    options, outcomes = parser.parse_args(), []
    for answers in sorted(HERE.glob("round*/answers.json")):
        for name, answer in json.loads(answers.read_text())["scripts"].items():
            for is_faulty in (False, True):
                label = f"{answers.parent.name}/{name}{' --faulty' if is_faulty else ''}"
                if options.words and not any(word in f"{label} " for word in options.words):
                    continue
                start = time.monotonic()
                report = scan(answers.with_name(name).resolve(), answer, is_faulty=is_faulty)
                outcomes.append(outcome_of(report, answer, is_faulty=is_faulty))
                print(f"{label:48}{outcomes[-1]:11}{time.monotonic() - start:5.0f} s", flush=True)
                if options.reports:
                    (options.reports / f"{label.replace('/', '-')}.json").write_text(json.dumps(report))
    print(f"{sum(outcome.islower() for outcome in outcomes)} of {len(outcomes)} right")
    sys.exit(not all(outcome.islower() for outcome in outcomes))


if __name__ == "__main__":
    main()

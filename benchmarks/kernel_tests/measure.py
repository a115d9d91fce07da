"""Times a library's own tests alone and under the plugin, and counts the verdicts.

    python benchmarks/kernel_tests/measure.py LIBRARY_ROOT --sample 6 test/transformers/test_rms_norm.py

Whatever follows the root goes to pytest. The first two runs only fill Triton's cache.
"""

import argparse
import collections
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

WAYS = {"alone": [], "plain": ["--gradcheck-doctor"], "all": ["--gradcheck-doctor-all"]}


def seconds_of(root, words):
    path = os.pathsep.join(filter(None, (str(Path(__file__).resolve().parent), os.environ.get("PYTHONPATH"))))
    command = [sys.executable, "-m", "pytest", "-p", "library_plugin", "-q", *words]
    started = time.monotonic()
    done = subprocess.run(
        command, cwd=root, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True
    )
    if done.returncode > 1:
        sys.exit(done.stdout + done.stderr)
    return time.monotonic() - started, done.stdout.splitlines()[-1]


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("root", type=Path)
    parser.add_argument("--warm", action="store_true", help="The cache is full already.")
    options, words = parser.parse_known_args()
    for way in () if options.warm else ("alone", "all"):
        seconds_of(options.root, [*WAYS[way], *words])
    with tempfile.TemporaryDirectory() as folder:
        report, alone = Path(folder, "report.json"), None
        for way, flags in WAYS.items():
            saving = [f"--gradcheck-doctor-json={report}"] if way == "all" else []
            seconds, outcome = seconds_of(options.root, [*flags, *saving, *words])
            alone = alone or seconds
            print(f"{way:6}{seconds:7.1f} s{seconds / alone:6.2f}x  {outcome}", flush=True)
        print(dict(collections.Counter(op["verdict"] for op in json.loads(report.read_text())["ops"])))


if __name__ == "__main__":
    main()

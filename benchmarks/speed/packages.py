"""Times whole commands on other people's code, each beside what it adds to. Start-up is included.

Rows that need a GPU are left out without one, and the suite's row without --tests.
"""

import argparse
import os
import re
import shlex
import statistics
import sys
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path
from unittest import mock

import outside
import torch
from table import label, print_row, processor

HERE = Path(__file__).resolve().parent


def compare(name, ours, beside, target, rounds):
    """Prints the medians. `ours` and `beside` each return their seconds and how they ended."""
    pairs = [(beside(), ours()) for _ in range(rounds)]
    theirs, mine = (statistics.median(seconds for seconds, _ in side) for side in zip(*pairs, strict=True))
    (_, their_ending), (_, my_ending) = pairs[-1]
    ratio = f"{mine / theirs:.1f}× (target {target:g}×)"
    print_row(name, f"{their_ending} in {theirs:.1f} s", f"{my_ending} in {mine:.1f} s", ratio)


def doctor(spec, name):
    usage, report = outside.run_doctor(HERE / spec, "--only", name)
    return usage.seconds, label(report["ops"][0])


def suite_row(arguments, rounds):
    def pytest(*flags):
        command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *arguments, *flags]
        usage = outside.watch(command, memory=False)
        output = usage.output.decode()
        verdicts = Counter(re.findall(r"(?m)::.*  \S+:\d+\S*: ([a-z/-]+)", output))
        tally = ", ".join(f"{count} {verdict}" for verdict, count in verdicts.most_common())
        tests = output.splitlines()[-1].rpartition(" in ")[0]
        return usage.seconds, f"{tests} ({tally})" if tally else tests

    compare("a package's tests", lambda: pytest("--gradcheck-doctor-all"), pytest, 5, rounds)


def kernel_row(name, rounds, *, cold):
    """With `cold`, each run starts with an empty Triton cache. Otherwise the median hides a first run."""

    def script():
        usage = outside.watch([sys.executable, str(HERE / "compare_once.py"), name], memory=False)
        return usage.seconds, usage.output.decode().strip() or "FAILED"

    def timed(run):
        with (
            tempfile.TemporaryDirectory() as empty,
            mock.patch.dict(os.environ, {"TRITON_CACHE_DIR": empty} if cold else {}),
        ):
            return run()

    ours = partial(doctor, "released.yaml", name)
    compare(
        f"{name}, cold cache" if cold else name, partial(timed, ours), partial(timed, script), 1.5, rounds
    )


def sweep_row(rounds):
    def start_up():
        return outside.start_up_seconds("cuda"), "torch and a context"

    compare("120-trial sweep", lambda: doctor("spec.yaml", "sweep-dcn"), start_up, 2, rounds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="?", default="", help="a regular expression: suite, liger, fla, sweep")
    parser.add_argument("--tests", type=shlex.split, help="pytest's arguments, such as 'kornia/test -k grad'")
    parser.add_argument("--rounds", type=int, default=3, help="runs of each side; the median counts")
    parser.add_argument("--cold", action="store_true", help="have each run compile its Triton kernels anew")
    options = parser.parse_args()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each process would compile its Python anew

    has_gpu = torch.cuda.is_available()
    gpu = torch.cuda.get_device_name() if has_gpu else "no GPU"
    print(f"{processor()}, {os.cpu_count()} cores, {gpu}, torch {torch.__version__}\n")
    if options.tests and re.search(options.rows, "suite"):
        suite_row(options.tests, options.rounds)
    for name in ("liger", "fla"):
        if has_gpu and re.search(options.rows, name):
            kernel_row(name, options.rounds, cold=options.cold)
    if has_gpu and re.search(options.rows, "sweep"):
        sweep_row(options.rounds)


if __name__ == "__main__":
    main()

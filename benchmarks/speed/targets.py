"""Times each piece of work that has a speed target, beside its baseline. Whole commands include start-up.

A row is skipped if it lacks what it needs: a GPU, liger-kernel, fla-core, --before or --kornia.
"""

import argparse
import importlib.util
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

from outside import describe_machine, gpu_name, label, print_row

HERE = Path(__file__).resolve().parent
SPEC = HERE / "targets.yaml"
EIGHT = "rms-norm add-rms-norm layer-norm poly-norm swiglu geglu relu-squared softmax".split()  # noqa: SIM905


class Timing(NamedTuple):
    seconds: float
    ending: str
    finished: bool = True

    def __str__(self):
        return f"{self.seconds:.2f} s ({self.ending})" if self.finished else f"over {self.seconds:.0f} s"


def tally(verdicts):
    return ", ".join(f"{count} {verdict}" for verdict, count in Counter(verdicts).most_common())


class Commands:
    """Runs the commands of one row."""

    def __init__(self, row, options):
        self.options = options
        self.timeline = {"TIMELINE": str(options.timelines / f"{row}.txt")} if options.timelines else {}

    def python(self, *arguments, read=str.strip, cold=False, folder=None, **variables):
        """`read` makes the ending of the output. With `cold`, Triton starts from an empty cache."""
        with tempfile.TemporaryDirectory() as empty:
            environment = os.environ | variables | ({"TRITON_CACHE_DIR": empty} if cold else {})
            environment.pop("PYTHONDONTWRITEBYTECODE", None)  # or each process would compile its Python anew
            started = time.perf_counter()
            try:
                done = subprocess.run(
                    [sys.executable, "-W", "ignore", *map(str, arguments)],
                    cwd=folder,
                    env=environment,
                    capture_output=True,
                    text=True,
                    timeout=self.options.patience,
                    check=False,
                )
            except subprocess.TimeoutExpired:
                return Timing(self.options.patience, "", finished=False)
            seconds = time.perf_counter() - started
        if not done.stdout:
            sys.exit(f"{' '.join(map(str, arguments))} failed:\n{done.stderr}")
        return Timing(seconds, read(done.stdout))

    def by_hand(self, *names, cold=False):
        return self.python(HERE / "by_hand.py", SPEC, *names, cold=cold)

    def doctor(self, *names, spec=SPEC, cold=False, checkout=None):
        program = [HERE / "timeline.py"] if self.timeline and not checkout else ["-m", "gradcheck_cli"]
        return self.python(
            *(*program, "run", spec, "--json", "-", *(f"--only={name}" for name in names)),
            read=lambda output: tally(map(label, json.loads(output)["ops"])),
            cold=cold,
            folder=checkout,
            **self.timeline,
        )

    def pytest(self, *flags):
        def read(output):
            verdicts = re.findall(r"(?m)::.*  \S+:\d+\S*: ([a-z/-]+)", output)
            return tally(verdicts) or output.splitlines()[-1].rpartition(" in ")[0]

        path = os.pathsep.join([str(HERE), *filter(None, [os.environ.get("PYTHONPATH")])])
        plugins = ["-p", "no:cacheprovider", "-p", "kornia_fixtures", "-p", "timeline"]
        arguments = ["-m", "pytest", "-q", "-o", "addopts=", *plugins, "test", "-k", "grad", *flags]
        return self.python(
            *arguments, read=read, folder=self.options.kornia, PYTHONPATH=path, **self.timeline
        )

    def both(self, baseline, ours, *, warm_up=False):
        """Returns the two timings. `warm_up` first fills the compilers' caches by a run of ours."""
        if warm_up:
            ours()
        with ThreadPoolExecutor(2 if self.options.at_once else 1) as threads:
            return tuple(threads.map(lambda run: run(), (baseline, ours)))


def diagnose_again(commands):
    """The baseline is the first diagnosis, and the target is in seconds."""
    script = commands.python(HERE / "diagnose_twice.py", read=json.loads, **commands.timeline)
    return [Timing(*each) for each in script.ending] if script.finished else (script, script)


def beside_script(commands, names, *, cold=False, warm_up=False):
    sides = (partial(run, *names, cold=cold) for run in (commands.by_hand, commands.doctor))
    return commands.both(*sides, warm_up=warm_up)


def sweep(commands):
    start_up = partial(
        commands.python, "-c", "import torch; torch.zeros(1, device='cuda'); print('a context')"
    )
    return commands.both(
        start_up, partial(commands.doctor, "sweep-dcn", spec=HERE / "spec.yaml"), warm_up=True
    )


def beside_release(commands, name):
    ours = partial(commands.doctor, name)
    return commands.both(partial(ours, checkout=commands.options.before), ours)


def kornia(commands):
    return commands.both(commands.pytest, partial(commands.pytest, "--gradcheck-doctor-all"))


# Each row's measurement, its target, and what it needs.
ROWS = {
    "diagnose-again": (diagnose_again, "1 s", ["a GPU", "liger_kernel"]),
    "large-norm": (
        partial(beside_script, names=["large-norm"], warm_up=True),
        "1.5×",
        ["a GPU", "liger_kernel"],
    ),
    "eight-kernels": (partial(beside_script, names=EIGHT, cold=True), "1.5×", ["a GPU", "liger_kernel"]),
    "autotuned": (partial(beside_script, names=["autotuned"], cold=True), "1.5×", ["a GPU", "fla"]),
    "sweep": (sweep, "2×", ["a GPU"]),
    "recurrence": (partial(beside_script, names=["recurrence"]), "2×", []),
    "encoder-layer": (partial(beside_script, names=["encoder-layer"]), "2×", []),
    "sine": (partial(beside_release, name="sine"), "0.2×", ["--before"]),
    "sine-one-off": (partial(beside_release, name="sine-one-off"), "0.2×", ["--before"]),
    "kornia": (kornia, "4×", ["--kornia"]),
}


def outcome(baseline, ours, target):
    """Returns the ratio, and whether the target is met. A baseline that was stopped bounds the ratio."""
    if not ours.finished:
        return "", "unfinished"
    ratio = ours.seconds / baseline.seconds
    is_met = (ours.seconds if target.endswith("s") else ratio) <= float(target.rstrip(" s×"))
    if baseline.finished:
        return f"{ratio:.2f}×", "met" if is_met else "missed"
    return f"under {ratio:.2f}×", "met" if is_met else "unknown"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=ROWS, metavar="ROW", help=", ".join(ROWS))
    parser.add_argument("--before", type=Path, help="a checkout of commit 4e98d26")
    parser.add_argument("--kornia", type=Path, help="kornia 0.6.2's unpacked source package")
    parser.add_argument("--timelines", type=lambda path: Path(path).resolve(), help="a folder for profiles")
    parser.add_argument("--patience", type=float, metavar="SECONDS", help="stop each command after this")
    parser.add_argument("--at-once", action="store_true", help="run a row's two sides at the same time")
    options = parser.parse_args()
    if options.timelines:
        options.timelines.mkdir(parents=True, exist_ok=True)
    present = {"a GPU": gpu_name(), "--before": options.before, "--kornia": options.kornia}
    present |= {name: importlib.util.find_spec(name) for name in ("liger_kernel", "fla")}

    print(f"{describe_machine()}\n")
    print_row("Row", "Baseline", "Ours", "Ratio", "Target", "")
    for name in options.only or ROWS:
        measure, target, needs = ROWS[name]
        if lacking := [need for need in needs if not present[need]]:
            print_row(name, "", "", "", target, f"skipped: needs {lacking[0]}")
            continue
        baseline, ours = measure(Commands(name, options))
        ratio, verdict = outcome(baseline, ours, target)
        print_row(name, baseline, ours, ratio, target, verdict)


if __name__ == "__main__":
    main()

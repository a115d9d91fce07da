"""Checks released GPU kernels against plain references, all parts side by side, and prints one table.

Needs a CUDA GPU, triton, einops, psutil and nvidia-ml-py. Each release is installed into a temporary folder,
and Triton's cache starts empty. Exits with 1 unless every op finished as expected. A current kernel is
expected to pass unless its spec says otherwise, so read the second opinion on one that does not.
"""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import yaml
from gpu_memory import GpuMemory

HERE = Path(__file__).resolve().parent
LIGER, FLA = "liger-kernel==0.8.7", "fla-core==0.6.2"
# For each op of mended.yaml: its package, the faulty release, and the mended one.
MENDED = {
    "cross-entropy": ("liger-kernel", "0.5.8", "0.5.9"),
    "rope": ("liger-kernel", "0.5.2", "0.5.3"),
    "layer-norm": ("liger-kernel", "0.5.3", "0.5.4"),
    "short-convolution": ("fla-core", "0.5.0", "0.5.1"),
}
SECONDS_TO_REPORT = 6  # that an interrupted command gets, within the limit
SAMPLE_SECONDS = 0.1
WORTH_SHOWING = 2  # times the reference's own error


@dataclass
class Part:
    name: str
    spec: str
    releases: tuple[str, ...] = ()
    ops: tuple[str, ...] = ()  # all of the spec's, if none
    faulty: bool = False
    jobs: int | None = 1
    case: str | None = None  # the one explored case to run


def chosen_parts(pattern):
    """Returns the parts, each with its ops whose `part/op` holds the pattern."""
    parts = [
        Part("long", "long.yaml", jobs=None),
        Part("frozen", "explore.yaml", (LIGER,), faulty=True, case="frozen:x"),
        Part("current", "current.yaml", (LIGER, FLA), jobs=12),
    ]
    for op, (package, faulty, mended) in MENDED.items():
        parts += [
            Part(f"{op}-{version}", "mended.yaml", (f"{package}=={version}",), (op,), version == faulty)
            for version in (faulty, mended)
        ]
    for part in parts:
        names = part.ops or [op["name"] for op in yaml.safe_load((HERE / part.spec).read_text())["ops"]]
        part.ops = tuple(name for name in names if re.search(pattern, f"{part.name}/{name}"))
    return [part for part in parts if part.ops]


def install(releases, wheels, scratch):
    """Returns the folder of each release."""
    folders = {release: scratch / release.replace("==", "-") for release in releases}
    index = ["--no-index", *(f"--find-links={folder}" for folder in wheels)] if wheels else []
    pip = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "-q",
        "--no-deps",
        "--no-compile",
        "--root-user-action=ignore",
    ]
    pips = {r: subprocess.Popen([*pip, *index, f"--target={folder}", r]) for r, folder in folders.items()}
    if failed := [release for release, process in pips.items() if process.wait()]:
        sys.exit(f"pip could not install {', '.join(failed)}")
    return folders


def environment_for(part, folders, scratch):
    path = [*(folders[release] for release in part.releases), HERE.parents[2], os.environ.get("PYTHONPATH")]
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, filter(None, path))),
        "PYTHONDONTWRITEBYTECODE": "",  # or each worker would compile the release's Python anew
        "TORCHDYNAMO_DISABLE": "1",  # FLA would import Inductor, for functions that are not checked here
        "TRITON_CACHE_DIR": str(scratch / "triton"),
    }


class Command:
    """A Python command, started at once, whose output goes to files."""

    def __init__(self, arguments, environment, output):
        self.started, self.seconds = time.monotonic(), None
        with output.open("w") as stdout, Path(f"{output}.log").open("w") as stderr:
            self.process = subprocess.Popen(
                [sys.executable, *map(str, arguments)], env=environment, stdout=stdout, stderr=stderr
            )

    def finish(self, deadline):
        """Waits for it. Near the deadline it is interrupted, so that it reports what it has."""
        for moment, ending in ((deadline - SECONDS_TO_REPORT, signal.SIGINT), (deadline, signal.SIGKILL)):
            try:
                self.process.wait(max(0.0, moment - time.monotonic()))
            except subprocess.TimeoutExpired:
                self.process.send_signal(ending)
        self.process.wait()
        self.seconds = time.monotonic() - self.started


def start(part, environment, out):
    """Returns the part's check and its second opinion, both running."""
    given = [HERE / part.spec, *(f"--only={op}" for op in part.ops)]
    check = ["-m", "gradcheck_cli", "run", *given, "--json", out / f"{part.name}.json"]
    check += [f"--{flag}={value}" for flag, value in (("jobs", part.jobs), ("case", part.case)) if value]
    return (
        Command(check, environment, out / f"{part.name}.txt"),
        Command([HERE / "confirm.py", *given], environment, out / f"{part.name}.jsonl"),
    )


def finish(commands, deadline):
    """Waits for them all, and returns the GPU memory that they took."""
    memory, done = GpuMemory(), threading.Event()

    def sample():
        while not done.wait(SAMPLE_SECONDS):
            memory.sample()

    threading.Thread(target=sample, daemon=True).start()
    with ThreadPoolExecutor(len(commands)) as threads:
        list(threads.map(lambda command: command.finish(deadline), commands))
    done.set()
    return memory


def results_of(part, out):
    """Returns the result of each op that has one."""
    report = out / f"{part.name}.json"
    return {op["name"]: op for op in json.loads(report.read_text())["ops"]} if report.exists() else {}


def label(result):
    return "/".join(filter(None, (result["verdict"], result["cause"]))) if result else "unfinished"


def is_expected(part, result):
    if not result:
        return False
    if not part.faulty:
        return result["expect_met"] or (not result["expect"] and result["verdict"] == "pass")
    return any(found["defect"] and found["params"].get("@case") == part.case for found in result["findings"])


def second_opinion(part, op, out):
    """Yields a line for the inputs as given, and one for each other case in which the kernel stands out."""
    for line in (out / f"{part.name}.jsonl").read_text().splitlines():
        row = json.loads(line) if line.startswith("{") and line.endswith("}") else {}
        if row.get("op") != op:
            continue
        errors = {
            name: f"{kernel:.2g} ({own:.2g})"
            for name, (kernel, own) in row.get("errors", {}).items()
            if row["case"] == "as given" or not kernel <= WORTH_SHOWING * own
        }
        if shown := row.get("raised", "")[:120] or ", ".join(f"{n} {e}" for n, e in errors.items()):
            yield f"{row['case']}: {shown}"


def print_table(parts, checks, results, memory):
    print("| Part | Seconds | GPU GB | Op | Verdict | Expected |\n|---|---|---|---|---|---|")
    for part, check in zip(parts, checks, strict=True):
        peak = memory.by_command[check.process.pid]
        head = f"{part.name} | {check.seconds:.0f} | {f'{peak / 1e9:.1f}' if peak else '?'}"
        for op in part.ops:
            result = results[part.name].get(op)
            mark = "" if is_expected(part, result) else ": NO"
            expected = part.case or ("a defect" if part.faulty else (result or {}).get("expect") or "pass")
            print(f"| {head} | {op} | {label(result)} | {expected}{mark} |")
            head = "| |"
    print(f"\nParts side by side: {len(parts)}. Whole GPU at its peak: {memory.whole_device / 1e9:.1f} GB.")


def last_words(part, op, out):
    """Returns the stage that an unfinished op had reached, or else how its command ended."""
    lines = (out / f"{part.name}.txt.log").read_text().splitlines()
    stages = [line for line in lines if f"] {op}: " in line]
    return (stages or lines or ["no output"])[-1]


def print_details(parts, results, out):
    print("\nSecond opinions: the kernel's relative error against float64 (the reference's own in bfloat16).")
    for part in parts:
        for op in part.ops:
            result = results[part.name].get(op)
            if not result:
                print(f"\n{part.name}/{op} is unfinished. Last: {last_words(part, op, out)[:200]}")
            elif result["verdict"] != "pass":
                summary = result["findings"][0]["summary"][:200] if result["findings"] else label(result)
                print(f"\n{part.name}/{op}: {summary}")
                for line in list(second_opinion(part, op, out)) or ["not measured"]:
                    print(f"  {line}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "subset", nargs="?", default="", help="a regular expression for part/op: ^long, current/fla"
    )
    parser.add_argument(
        "--wheels", action="append", type=Path, help="install from this folder; may be repeated"
    )
    parser.add_argument("--out", type=Path, default=Path("build/released"), help="the folder for the reports")
    parser.add_argument("--limit", type=float, default=600, help="seconds of wall time for everything")
    options = parser.parse_args()
    deadline, out = time.monotonic() + options.limit, options.out.resolve()
    if not (parts := chosen_parts(options.subset)):
        parser.error(f"no part/op matches {options.subset!r}")
    out.mkdir(parents=True, exist_ok=True)
    for part in parts:
        (out / f"{part.name}.json").unlink(missing_ok=True)
    # A shell starts a background job with SIGINT ignored, and the commands would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        scratch = Path(name)
        folders = install({release for part in parts for release in part.releases}, options.wheels, scratch)
        checks, opinions = zip(
            *(start(p, environment_for(p, folders, scratch), out) for p in parts), strict=True
        )
        memory = finish([*checks, *opinions], deadline)

    results = {part.name: results_of(part, out) for part in parts}
    print_table(parts, checks, results, memory)
    print_details(parts, results, out)
    return int(not all(is_expected(part, results[part.name].get(op)) for part in parts for op in part.ops))


if __name__ == "__main__":
    sys.exit(main())

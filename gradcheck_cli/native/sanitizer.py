"""Runs a failing call under compute-sanitizer, and reads the kernel and its line from the output."""

from __future__ import annotations

import os
import pickle
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterable
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any

from gradcheck_cli.isolation.messages import Assignment, Request
from gradcheck_cli.native.faults import bare_name
from gradcheck_cli.results.model import Finding
from gradcheck_cli.system.environment import torch_toolkit
from gradcheck_cli.system.launching import SCRATCH_VARIABLE, kill_group, start_python

_PROGRAM = "compute-sanitizer"
_WHEEL, _WHEEL_FOR_CUDA_12 = "nvidia-cuda-sanitizer-api", "nvidia-cuda-sanitizer-api-cu12"
# It sees a tensor's bounds only if each tensor is an allocation of its own, with nothing valid beside it.
_ENVIRONMENT = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
_FLAGS = ("--padding=4096", "--report-api-errors=no", "--show-backtrace=device", "--strip-paths=no")
_ENTRY = "gradcheck_cli.workers.sanitized"
_SECONDS_TO_START = 120
_MOST_SECONDS = 900

_MARK = "========="
_PREFIX = re.compile(r"^=+ ?", re.MULTILINE)
_ACCESS = re.compile(
    r"^Invalid (?:__)?(?P<space>\w+?)(?:__)? (?P<access>read|write|atomic) of size (?P<size>\d+).*\n"
    r" +at (?P<frame>.+)\n"
    r" +by thread (?P<thread>\(.+?\)) in block (?P<block>\(.+?\)).*\n"
    r"(?P<rest>(?: +.*\n)*)",
    re.MULTILINE,
)
# "kernel(float *)+0x70 in file.cu:9", or in older releases "0x70 in file.cu:9:kernel(float *)".
_FRAMES = (
    re.compile(r"0x[0-9a-f]+ in (?:(?P<location>.+?:\d+):)?(?P<function>.+)"),
    re.compile(r"(?P<function>.+?)(?:[+:]0x[0-9a-f]+)?(?: in (?P<location>.+:\d+))?"),
)
# atomicAdd and its like are inlined from the toolkit's .hpp and .h files.
_TOOLKIT = re.compile(r"(?:_functions|_intrinsics|cuda_\w+)\.h(?:pp)?:")
_COMPLAINT = re.compile(r"^=+ (?:Error: |(?=Target application))(.+)", re.MULTILINE)
_CALLER = re.compile(r"Device Frame: ?(.+?)(?: \[0x[0-9a-f]+\])?$", re.MULTILINE)
_NEAREST = re.compile(r"and is (.+ (?:before|after) the nearest allocation) at \S+ (of size [\d,.]+ bytes)")


def _first_access(output: str) -> re.Match[str] | None:
    return _ACCESS.search(_PREFIX.sub("", output))


def first_report(lines: Iterable[str]) -> str:
    """Returns the sanitizer's own lines, up to the empty one that closes the first invalid access."""
    report = ""
    for line in lines:
        if line.startswith(_MARK):
            report += line
            if line.strip() == _MARK and _first_access(report):
                break
    return report


def _kernel_and_line(access: re.Match[str]) -> tuple[str, str | None]:
    """Returns the outermost function of the access's stack, and its innermost line in the user's code."""
    stack = (text.strip() for text in (access["frame"], *_CALLER.findall(access["rest"])))
    frames = [next(filter(None, (pattern.fullmatch(text) for pattern in _FRAMES))) for text in stack]
    lines = (frame["location"] for frame in frames)
    return bare_name(frames[-1]["function"]), next(
        (at for at in lines if at and not _TOOLKIT.search(at)), None
    )


def with_sanitizer_output(finding: Finding, output: str) -> Finding:
    """Returns the finding with the first invalid access that the output reports, or why there is none."""
    if not (found := _first_access(output)):
        complaint = _COMPLAINT.search(output)
        reason = complaint[1] if complaint else "it reported no invalid access."
        return replace(finding, evidence=[*finding.evidence, f"compute-sanitizer gave no line: {reason}"])
    kernel, location = _kernel_and_line(found)
    misaligned, nearest = "is misaligned" in found["rest"], _NEAREST.search(found["rest"])
    kind, at = "a misaligned" if misaligned else "an invalid", f" at {location}" if location else ""
    lines = [
        f"compute-sanitizer's first error is {kind} {found['size']}-byte {found['access']} of "
        f"{found['space']} memory in {kernel}{at}, by thread {found['thread']} of block {found['block']}."
    ]
    if nearest and not misaligned:
        lines.append(f"That address is {nearest[1]} {nearest[2]}.")
    if not location:
        lines.append("Build the kernel with -lineinfo to get its line.")
    # A kernel may stray on both sides, and the guards may have met another access first.
    side = "before" if nearest and " before " in nearest[1] else "past"
    verb = "reads" if found["access"] == "read" else "writes"
    summary = finding.summary.replace(f" reaches {side} ", f" {verb} {side} ", 1)
    return replace(
        finding, summary=summary, location=location or finding.location, evidence=[*finding.evidence, *lines]
    )


def find_sanitizer() -> str | None:
    homes = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"]
    folders = [os.environ.get("PATH", ""), *(str(Path(home, "bin")) for home in homes if home)]
    for wheel in (*metadata.distributions(name=_WHEEL), *metadata.distributions(name=_WHEEL_FOR_CUDA_12)):
        folders += [str(Path(file.locate()).parent) for file in wheel.files or () if file.name == _PROGRAM]
    return shutil.which(_PROGRAM, path=os.pathsep.join(folders))


def sanitize(program: str, assignment: Assignment, request: Request[Any], timeout: float) -> str:
    """Returns what the sanitizer says, as far as its first error."""
    seconds = min(_SECONDS_TO_START + timeout, _MOST_SECONDS)
    with tempfile.TemporaryDirectory(prefix="gradcheck-doctor-") as folder:
        job = Path(folder, "job")
        job.write_bytes(pickle.dumps((assignment, request, seconds)))
        with start_python(
            _ENTRY,
            [job],
            under=[program, *_FLAGS],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            errors="replace",
            env={**os.environ, **_ENVIRONMENT, SCRATCH_VARIABLE: folder},
        ) as process:
            try:
                # Counting the errors of a million more threads would take minutes.
                return first_report(process.stdout or ())
            finally:
                kill_group(process.pid)


def with_kernel_line(
    finding: Finding, assignment: Assignment, request: Request[Any], timeout: float
) -> Finding:
    toolkit = torch_toolkit()
    if toolkit == "rocm":
        advice = "The kernel and its line are not available on ROCm, which has no compute-sanitizer."
    elif program := find_sanitizer():
        return with_sanitizer_output(finding, sanitize(program, assignment, request, timeout))
    else:
        wheel = _WHEEL_FOR_CUDA_12 if toolkit == "cuda12" else _WHEEL
        advice = f"For the kernel and its line, install compute-sanitizer: pip install {wheel}"
    return replace(finding, evidence=[*finding.evidence, advice])

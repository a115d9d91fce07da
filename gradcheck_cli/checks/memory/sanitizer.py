"""Runs a failing call under compute-sanitizer, for the kernel and its line."""

from __future__ import annotations

import os
import pickle
import shutil
import subprocess
import tempfile
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any

from gradcheck_cli.checks.memory.sanitizer_output import first_report, with_sanitizer_output
from gradcheck_cli.isolation.messages import Assignment, Request
from gradcheck_cli.results.model import Finding
from gradcheck_cli.system.environment import torch_toolkit
from gradcheck_cli.system.launching import SCRATCH_VARIABLE, kill_group, start_python

_PROGRAM = "compute-sanitizer"
_WHEEL, _WHEEL_FOR_CUDA_12 = "nvidia-cuda-sanitizer-api", "nvidia-cuda-sanitizer-api-cu12"
# It sees a tensor's bounds only if each tensor is an allocation of its own, with nothing valid beside it.
_ENVIRONMENT = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
_FLAGS = ("--padding=4096", "--report-api-errors=no", "--show-backtrace=device", "--strip-paths=no")
_SWEEP = "gradcheck_cli.checks.memory.probes.sweep"
_SECONDS_TO_START = 120
_MOST_SECONDS = 900


def find_sanitizer() -> str | None:
    homes = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"]
    folders = [os.environ.get("PATH", ""), *(str(Path(home, "bin")) for home in homes if home)]
    for wheel in (*metadata.distributions(name=_WHEEL), *metadata.distributions(name=_WHEEL_FOR_CUDA_12)):
        folders += [str(Path(file.locate()).parent) for file in wheel.files or () if file.name == _PROGRAM]
    return shutil.which(_PROGRAM, path=os.pathsep.join(folders))


def sanitize(
    program: str, assignment: Assignment, request: Request[Any], timeout: float, entry: str = _SWEEP
) -> str:
    """Returns what the sanitizer says, as far as its first error. The module `entry` serves the request."""
    seconds = min(_SECONDS_TO_START + timeout, _MOST_SECONDS)
    with tempfile.TemporaryDirectory(prefix="gradcheck-doctor-") as folder:
        job = Path(folder, "job")
        job.write_bytes(pickle.dumps((assignment, request, seconds)))
        with start_python(
            entry,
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
    finding: Finding, assignment: Assignment, request: Request[Any], timeout: float, entry: str = _SWEEP
) -> Finding:
    toolkit = torch_toolkit()
    if toolkit == "rocm":
        advice = "The kernel and its line are not available on ROCm, which has no compute-sanitizer."
    elif program := find_sanitizer():
        return with_sanitizer_output(finding, sanitize(program, assignment, request, timeout, entry))
    else:
        wheel = _WHEEL_FOR_CUDA_12 if toolkit == "cuda12" else _WHEEL
        advice = f"For the kernel and its line, install compute-sanitizer: pip install {wheel}"
    return replace(finding, evidence=[*finding.evidence, advice])

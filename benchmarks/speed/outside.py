"""What the speed benchmarks share: a whole command's time and peak memory, and the words of a table."""

import contextlib
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import psutil


@dataclass
class Usage:
    seconds: float
    host_bytes: int  # proportional set size, summed over the command's processes
    gpu_bytes: int  # in use on the whole device beyond what was before, contexts included
    output: bytes


def _gpu_in_use():
    import torch  # here, since it would slow the start of a benchmark that reads no memory

    if not torch.cuda.is_available():
        return 0
    free, total = torch.cuda.mem_get_info()
    return total - free


def _resident(process):
    total = 0
    with contextlib.suppress(psutil.Error):
        for member in (process, *process.children(recursive=True)):
            total += member.memory_full_info().pss
    return total


def watch(command, memory):
    """Reading the memory takes a good part of a core, so it is done only if asked."""
    host, gpu, gpu_before = 0, 0, _gpu_in_use()
    with tempfile.TemporaryFile() as output:
        started = time.perf_counter()
        process = psutil.Popen(command, stdout=output, stderr=subprocess.DEVNULL)
        while process.poll() is None:
            if memory:
                host, gpu = max(host, _resident(process)), max(gpu, _gpu_in_use() - gpu_before)
            time.sleep(0.1 if memory else 0.02)
        seconds = time.perf_counter() - started
        output.seek(0)
        return Usage(seconds, host, gpu, output.read())


def run_doctor(spec, *options, memory=False):
    usage = watch([sys.executable, "-m", "gradcheck_cli", "run", str(spec), "--json", "-", *options], memory)
    return usage, json.loads(usage.output)


def start_up_seconds(device):
    """What a script pays before its first check."""
    return watch(
        [sys.executable, "-c", f"import torch; torch.zeros(1, device={device!r})"], memory=False
    ).seconds


def gpu_name():
    """Returns the first GPU's name, or None. It opens no context, which would weigh on the timings."""
    if not shutil.which("nvidia-smi"):
        return None
    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, check=False).stdout
    return next(iter(re.findall(r"GPU \d+: (.*) \(", listing)), None)


def describe_machine():
    cpuinfo = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    processor = named[1] if named else platform.machine()
    return f"{processor}, {os.cpu_count()} cores, {gpu_name() or 'no GPU'}, torch {metadata.version('torch')}"


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def label(op):
    return "/".join(filter(None, (op["verdict"], op["cause"])))

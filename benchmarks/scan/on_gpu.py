"""Scans a Llama on a GPU, as it is and with a 2% error planted in each of two of Liger's ops.

The runs go two at a time, each with an empty Triton cache and half of the cores for torch's threads.
Needs liger-kernel 0.8.7, nvidia-ml-py and psutil.
"""

import argparse
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "reference" / "released"))
from gpu_memory import GpuMemory

LLAMA = Path(__file__).with_name("llama.py")
PLANTED = {  # the op's file, its code, and that code with a gradient 2% too large
    "gate": ("swiglu.py", "da_row, mask=mask)", "da_row * 1.02, mask=mask)"),
    "head": (
        "fused_linear_cross_entropy.py",
        "grad_weight.detach() if",
        "grad_weight.detach().mul_(1.02) if",
    ),
}


def plant_error(folder, file, right, wrong):
    """Copies Liger into the folder, with one error."""
    shutil.copytree(Path(importlib.util.find_spec("liger_kernel").origin).parent, folder / "liger_kernel")
    kernel = folder / "liger_kernel" / "ops" / file
    assert right in kernel.read_text()
    kernel.write_text(kernel.read_text().replace(right, wrong))


def measure(command, folder, log):
    """Returns the exit code, the seconds and the peak of GPU memory, with the contexts of all processes."""
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path, "TRITON_CACHE_DIR": str(folder / "cache")}
    environment["OMP_NUM_THREADS"] = str(max(1, os.cpu_count() // 2))
    memory, start = GpuMemory(), time.monotonic()
    with log.open("w") as output:
        process = subprocess.Popen([sys.executable, *command], env=environment, stdout=output, stderr=output)
        while process.poll() is None:
            memory.sample()
            time.sleep(0.1)
    return process.returncode, time.monotonic() - start, memory.by_command[process.pid]


def verdicts(report):
    for op in json.loads(report.read_text())["ops"] if report.exists() else ():
        yield f"{Path(op['name']).name}: {op['verdict']}, {op['seconds']} s, resolution {op['resolution']}"
        yield from (f"  {f['summary']} {f['module']} {f['location']}" for f in op["findings"])


def run(name, script, logs):
    with tempfile.TemporaryDirectory() as root:
        folder = Path(root)
        report = folder / "report.json"
        if name in PLANTED:
            plant_error(folder, *PLANTED[name])
        scan = [] if name == "alone" else ["-m", "gradcheck_cli", "scan", "--json", report]
        return *measure([*scan, script], folder, (logs or folder) / f"{name}.txt"), list(verdicts(report))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "script", nargs="?", default=LLAMA, help="a training script on Liger's SwiGLU and fused loss"
    )
    parser.add_argument("--logs", type=Path, help="a folder for each run's whole output")
    parser.add_argument("--no-planted", action="store_true", help="time the healthy script's scan only")
    options, own_peak = parser.parse_args(), None
    names = ["alone", "healthy", *([] if options.no_planted else PLANTED)]
    runs = []
    for pair in (names[:2], names[2:]):  # a second scan would share the GPU with the one that is timed
        with ThreadPoolExecutor(2) as threads:
            runs += threads.map(lambda name: run(name, options.script, options.logs), pair)
    for name, (code, seconds, peak, lines) in zip(names, runs, strict=True):
        own_peak = peak if own_peak is None else own_peak
        ratio = f", {peak / own_peak:.2f} times the script's" if own_peak else ""
        print(f"{name}: exit {code}, {seconds:.1f} s, {peak / 2**30:.1f} GiB{ratio}")
        print("".join(f"  {line}\n" for line in lines), end="", flush=True)


if __name__ == "__main__":
    main()

"""Scans llama.py on a GPU, as it is and with a 2% error planted in one of Liger's kernels.

The runs share the GPU, and each has an empty Triton cache. Needs liger-kernel 0.8.7, nvidia-ml-py and psutil.
"""

import argparse
import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "reference" / "released"))
from gpu_memory import GpuMemory

LLAMA = str(Path(__file__).with_name("llama.py"))
RIGHT, WRONG = "da_row, mask=mask)", "da_row * 1.02, mask=mask)"  # where SwiGLU's backward stores


def plant_error(folder):
    """Copies Liger into the folder, with the gate's gradient 2% too large."""
    shutil.copytree(Path(importlib.util.find_spec("liger_kernel").origin).parent, folder / "liger_kernel")
    kernel = folder / "liger_kernel" / "ops" / "swiglu.py"
    assert RIGHT in kernel.read_text()
    kernel.write_text(kernel.read_text().replace(RIGHT, WRONG))


def hide_peft(folder):
    """Liger imports peft and transformers wherever they are installed, in each worker, and uses neither."""
    (folder / "peft.py").write_text("raise ImportError")


RUNS = {
    "script alone": (False, [hide_peft]),
    "healthy": (True, [hide_peft]),
    "planted": (True, [hide_peft, plant_error]),
    "healthy, with peft": (True, []),
}


class Run:
    def __init__(self, folder, is_scan, changes):
        folder.mkdir()
        for change in changes:
            change(folder)
        self.report, self.log, self.seconds = folder / "report.json", [], None
        scan = ["-m", "gradcheck_cli", "scan", "--json", self.report] * is_scan
        path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
        self._start = time.monotonic()
        self.process = subprocess.Popen(
            [sys.executable, "-u", *scan, LLAMA],
            env=os.environ | {"PYTHONPATH": path, "TRITON_CACHE_DIR": str(folder / "cache")},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def follow(self):
        for line in self.process.stdout:
            self.log.append(f"{time.monotonic() - self._start:6.1f} {line}")
        self.process.wait()
        self.seconds = time.monotonic() - self._start

    def verdicts(self):
        for op in json.loads(self.report.read_text())["ops"] if self.report.exists() else ():
            name = Path(op["name"]).name
            yield f"{name}: {op['verdict']}, {op['seconds']} s, resolution {op['resolution']}"
            yield from (f"  {f['summary']} {f['module']} {f['location']}" for f in op["findings"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=120, help="after which a scan is interrupted")
    parser.add_argument("--logs", type=Path, help="a folder for each run's whole output")
    options = parser.parse_args()
    memory, deadline = GpuMemory(), time.monotonic() + options.seconds
    with tempfile.TemporaryDirectory() as root, ThreadPoolExecutor(len(RUNS)) as threads:
        runs = {name: Run(Path(root, str(at)), *RUNS[name]) for at, name in enumerate(RUNS)}
        following = [threads.submit(run.follow) for run in runs.values()]
        while wait(following, timeout=0.1).not_done and time.monotonic() < deadline:
            memory.sample()
        for ending in (signal.SIGINT, signal.SIGKILL):
            for run in runs.values():
                run.process.send_signal(ending)
            wait(following, timeout=5)
        own = memory.by_command[runs["script alone"].process.pid]
        for name, run in runs.items():
            peak = memory.by_command[run.process.pid]
            ratio = f", {peak / own:.2f} times the script's" if own else ""
            print(
                f"{name}: exit {run.process.returncode}, {run.seconds:.1f} s, {peak / 2**30:.1f} GiB{ratio}"
            )
            print("".join(f"  {line}\n" for line in run.verdicts()), end="")
            if options.logs:
                (options.logs / f"scan-{name.replace(',', '').replace(' ', '-')}.txt").write_text(
                    "".join(run.log)
                )
        print(f"All runs together: {memory.whole_device / 2**30:.1f} GiB")


if __name__ == "__main__":
    main()

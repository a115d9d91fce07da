"""The peak GPU memory of commands that share one GPU."""

import contextlib
import os
from collections import Counter

import psutil
import pynvml


class GpuMemory:
    """Peaks in bytes, contexts included. Where the driver numbers processes otherwise, commands stay at 0."""

    def __init__(self):
        self.by_command = Counter()  # by the id of a child of this process, summed over its descendants
        self.whole_device = 0

    def sample(self):
        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            gpu, now = pynvml.nvmlDeviceGetHandleByIndex(0), Counter()
            self.whole_device = max(self.whole_device, pynvml.nvmlDeviceGetMemoryInfo(gpu).used)
            for user in pynvml.nvmlDeviceGetComputeRunningProcesses(gpu):
                now[_command_of(user.pid)] += user.usedGpuMemory or 0
            self.by_command |= now


def _command_of(pid):
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        return next((p.pid for p in (process, *process.parents()) if p.ppid() == os.getpid()), None)

"""Chooses each op's device, and how many ops may share one."""

from __future__ import annotations

import threading
from collections.abc import Iterable
from dataclasses import replace

from gradcheck_cli.isolation.messages import Machine
from gradcheck_cli.isolation.op_workers import Share
from gradcheck_cli.isolation.process import usable_cores
from gradcheck_cli.plans.plan import OpPlan
from gradcheck_cli.spec.sources import KernelSource
from gradcheck_cli.system.environment import torch_toolkit

_MOST_JOBS = 16
_MOST_SHARES = 3  # of the cores; few ops need more than one worker's imports, so their shares may overlap
# Processes take turns on a GPU, but they import and compile side by side. Each one's context takes memory.
_GPU_BYTES_PER_JOB = 3 * 2**30
_MOST_JOBS_PER_GPU = 8
_NO_KERNELS_ON_ROCM = "The bundled kernels are built for NVIDIA's GPUs or for the CPU, and not for ROCm."


def jobs_per_gpu(machine: Machine) -> int:
    return max(1, min(_MOST_JOBS_PER_GPU, machine.gpu_bytes // _GPU_BYTES_PER_JOB))


def default_jobs(devices: Iterable[str], machine: Machine) -> int:
    on_gpu = any(device != "cpu" for device in devices)
    return min(usable_cores(), len(machine.gpus) * jobs_per_gpu(machine) if on_gpu else _MOST_JOBS)


def share_of_each(ops: int, jobs: int, machine: Machine) -> Share:
    """Divides the GPU's room and the cores among the ops that run at once."""
    most_waiting = max(1, min(jobs // max(1, ops), jobs_per_gpu(machine)) - 1)
    spare_cores = usable_cores() // max(1, min(jobs, ops, _MOST_SHARES)) - 1
    return Share(threading.Semaphore(0), most_waiting, spare_cores)


def gpu_index(device: str) -> int:
    return int(device.partition(":")[2] or 0)


def name_devices(devices: Iterable[str], machine: Machine) -> str:
    """Returns a report's words for where its ops ran."""
    indices = {gpu_index(device) for device in devices if device != "cpu"}
    names = dict.fromkeys(name for index, name in enumerate(machine.gpus) if index in indices)
    return f"cuda ({', '.join(names)})" if names else "cpu"


def fitted_to_rocm(plan: OpPlan) -> OpPlan:
    """Returns the plan, moved to the CPU or skipped if it is a bundled kernel's and the GPU is AMD's."""
    if not isinstance(plan.source, KernelSource) or plan.device == "cpu" or torch_toolkit() != "rocm":
        return plan
    if plan.device == "auto":
        return replace(plan, device="cpu", notes=(*plan.notes, f"It ran on the CPU. {_NO_KERNELS_ON_ROCM}"))
    return replace(plan, skip_reason=plan.skip_reason or _NO_KERNELS_ON_ROCM)


def device_for(plan: OpPlan, position: int, machine: Machine) -> str | None:
    """Returns the device to run the op on, or None if it is skipped or needs one that is not here."""
    if plan.skip_reason:
        return None
    if plan.device == "auto":
        gpus = len(machine.gpus)
        return "cpu" if not gpus else "cuda" if gpus == 1 else f"cuda:{position % gpus}"
    return None if plan.device != "cpu" and gpu_index(plan.device) >= len(machine.gpus) else plan.device

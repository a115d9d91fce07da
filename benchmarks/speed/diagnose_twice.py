"""Diagnoses Liger's RMSNorm twice, on other inputs each time, and prints the seconds and verdicts."""

import json
import time

import timeline  # noqa: F401
import torch
from liger_kernels import plain_rms_norm, rms_norm

from gradcheck_cli import diagnose


def timed_diagnosis():
    inputs = [
        torch.randn(shape, dtype=torch.bfloat16, device="cuda", requires_grad=True)
        for shape in ((512, 1024), (1024,))
    ]
    started = time.perf_counter()
    result = diagnose(rms_norm, inputs, reference=plain_rms_norm, allow=["in-place"])
    return time.perf_counter() - started, result.verdict


if __name__ == "__main__":
    print(json.dumps([timed_diagnosis(), timed_diagnosis()]))

"""The state of torch and of the generators around a call, which a worker does not inherit."""

from __future__ import annotations

import operator
import pickle
import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

_BACKEND_FLAGS = (
    "cudnn.enabled",
    "cudnn.benchmark",
    "cudnn.deterministic",
    "cudnn.allow_tf32",
    "cuda.matmul.allow_tf32",
    "mkldnn.enabled",
)
_ATTENTION_KERNELS = ("flash", "mem_efficient", "math", "cudnn")


def _deterministic() -> tuple[bool, bool]:
    return torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()


@dataclass(frozen=True)
class Ambient:
    default_dtype: torch.dtype
    default_device: torch.device
    deterministic: tuple[bool, bool]  # and whether it only warns
    backend_flags: dict[str, Any]
    attention_kernels: dict[str, bool]
    autocast: dict[str, torch.dtype]  # for each device type where it is on

    @classmethod
    def now(cls) -> Ambient:
        flags = {}
        for name in _BACKEND_FLAGS:
            with suppress(RuntimeError):  # torch refuses the TF32 flags once their newer forms are set
                flags[name] = operator.attrgetter(name)(torch.backends)
        kernels = {name: getattr(torch.backends.cuda, f"{name}_sdp_enabled")() for name in _ATTENTION_KERNELS}
        autocast = {
            device: torch.get_autocast_dtype(device)
            for device in ("cpu", "cuda")
            if torch.is_autocast_enabled(device)
        }
        return cls(
            torch.get_default_dtype(), torch.empty(0).device, _deterministic(), flags, kernels, autocast
        )

    def adopt(self) -> None:
        """Sets what holds for a whole process."""
        torch.set_default_dtype(self.default_dtype)
        if self.deterministic != _deterministic():  # setting it imports torch's compiler
            torch.use_deterministic_algorithms(self.deterministic[0], warn_only=self.deterministic[1])
        for name, value in self.backend_flags.items():
            owner, _, flag = name.rpartition(".")
            with suppress(RuntimeError):
                if operator.attrgetter(name)(torch.backends) != value:
                    setattr(operator.attrgetter(owner)(torch.backends), flag, value)
        for name, enabled in self.attention_kernels.items():
            getattr(torch.backends.cuda, f"enable_{name}_sdp")(enabled)

    @property
    def wraps_calls(self) -> bool:
        return bool(self.autocast) or self.default_device.type != "cpu"

    @contextmanager
    def around_call(self) -> Iterator[None]:
        """Sets what must hold for the op and not for the probes."""
        with ExitStack() as stack:
            if self.default_device.type != "cpu":
                stack.enter_context(self.default_device)
            for device, dtype in self.autocast.items():
                stack.enter_context(torch.autocast(device, dtype))
            yield


def save_generators() -> bytes:
    gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    of_torch = [state.numpy() for state in (torch.get_rng_state(), *gpus)]
    return pickle.dumps((of_torch, np.random.get_state(), random.getstate()))


def restore_generators(saved: bytes) -> None:
    of_torch, of_numpy, of_python = pickle.loads(saved)
    host, *gpus = map(torch.from_numpy, of_torch)
    torch.set_rng_state(host)
    torch.cuda.set_rng_state_all(gpus)
    np.random.set_state(of_numpy)
    random.setstate(of_python)

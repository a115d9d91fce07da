"""torch's global settings around a call, which a worker does not inherit."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch

from gradcheck_cli.capture.live.hook import unwatched
from gradcheck_cli.ops.generators import restore_generators, save_generators
from gradcheck_cli.torch_internals.modes import adopt_compiler_settings, changed_compiler_settings
from gradcheck_cli.torch_internals.precision import Precision

_ATTENTION_KERNELS = ("flash", "mem_efficient", "math", "cudnn")


@contextmanager
def undisturbed() -> Iterator[None]:
    """Lets us call an op in the user's own process, and leaves its generators and settings as they were.

    Inside, gradients are on, warnings are off and nothing is recorded. An operator that has no deterministic
    version only warns, since the checks use some.
    """
    is_strict = (
        torch.are_deterministic_algorithms_enabled()
        and not torch.is_deterministic_algorithms_warn_only_enabled()
    )
    with ExitStack() as undo, unwatched(), torch.enable_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        undo.callback(restore_generators, save_generators())
        if is_strict:
            undo.callback(torch.use_deterministic_algorithms, True)
            torch.use_deterministic_algorithms(True, warn_only=True)
        yield


@dataclass(frozen=True)
class TorchSettings:
    default_dtype: torch.dtype
    default_device: torch.device
    deterministic: bool  # a worker only warns of an operator that is not, since the probes use some
    precision: Precision
    attention_kernels: dict[str, bool]
    autocast: dict[str, torch.dtype]  # for each device type where it is on
    compiler: dict[str, dict[str, object]]

    @classmethod
    def now(cls) -> TorchSettings:
        kernels = {name: getattr(torch.backends.cuda, f"{name}_sdp_enabled")() for name in _ATTENTION_KERNELS}
        autocast = {
            device: torch.get_autocast_dtype(device)
            for device in ("cpu", "cuda")
            if torch.is_autocast_enabled(device)
        }
        return cls(
            torch.get_default_dtype(),
            torch.empty(0).device,
            torch.are_deterministic_algorithms_enabled(),
            Precision.now(),
            kernels,
            autocast,
            changed_compiler_settings(),
        )

    def adopt(self) -> None:
        """Applies the settings that hold for a whole process."""
        torch.set_default_dtype(self.default_dtype)
        if self.deterministic or torch.are_deterministic_algorithms_enabled():  # this imports the compiler
            torch.use_deterministic_algorithms(self.deterministic, warn_only=True)
        self.precision.adopt()
        adopt_compiler_settings(self.compiler)
        for name, enabled in self.attention_kernels.items():
            getattr(torch.backends.cuda, f"enable_{name}_sdp")(enabled)

    @contextmanager
    def around_call(self) -> Iterator[None]:
        """Applies the settings that must hold for the op, and not for the checks around it."""
        with ExitStack() as stack:
            if self.default_device.type != "cpu":
                stack.enter_context(self.default_device)
            for device, dtype in self.autocast.items():
                stack.enter_context(torch.autocast(device, dtype))
            yield

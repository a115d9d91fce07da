"""Loads a cubin into torch's CUDA context, and launches its kernels on torch's current stream."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from gradcheck_cli.build.launch import Launcher, pack_launch
from gradcheck_cli.build.nvrtc import build_cubin
from gradcheck_cli.torch_internals import current_stream_handle

_BLOCK = 128


class GpuModule:
    def __init__(
        self, source: Path, flags: Sequence[str], device_index: int, *, on_default_stream: bool = False
    ) -> None:
        """`on_default_stream` is a planted fault."""
        major, minor = torch.cuda.get_device_capability(device_index)
        cubin = build_cubin(source, f"sm_{major}{minor}", flags).read_bytes()
        # Only now is it known to be installed.
        from cuda.bindings import driver

        self._driver: Any = driver
        self._device_index, self._on_default_stream = device_index, on_default_stream
        device = _checked(self._driver.cuDeviceGet(device_index), "finding the device")
        self._context = _checked(self._driver.cuDevicePrimaryCtxRetain(device), "opening the context")
        self._module = self._in_context(f"loading {source.name}", self._driver.cuModuleLoadData, cubin)

    def launcher(self, kernel: str) -> Launcher:
        """A launcher for the function that the source exports with KERNEL(kernel)."""
        name = f"{kernel}_kernel".encode()
        function = self._in_context(f"loading {kernel}", self._driver.cuModuleGetFunction, self._module, name)
        action = f"launching {kernel}"

        def launch(threads: int, addresses: Sequence[int], shape: bytes) -> None:
            # The driver wants an array of pointers to the arguments, and there is one argument.
            arguments = ctypes.c_char_p(pack_launch(threads, addresses, shape))
            stream = 0 if self._on_default_stream else current_stream_handle(self._device_index)
            geometry = (-(-threads // _BLOCK), 1, 1, _BLOCK, 1, 1)
            self._in_context(
                action,
                self._driver.cuLaunchKernel,
                function,
                *geometry,
                0,
                stream,
                ctypes.addressof(arguments),
                0,
            )

        return launch

    def _in_context(self, action: str, call: Any, *arguments: Any) -> Any:
        # Autograd's threads may have no current context, and the caller's may be another device's.
        _checked(self._driver.cuCtxPushCurrent(self._context), action)
        try:
            return _checked(call(*arguments), action)
        finally:
            self._driver.cuCtxPopCurrent()


def _checked(result: tuple[Any, ...], action: str) -> Any:
    if result[0]:
        from cuda.bindings import driver

        # Worded as torch words it, since a launch also reports the faults of earlier kernels.
        _, description = driver.cuGetErrorString(result[0])
        raise RuntimeError(f"CUDA error: {description.decode()} ({result[0].name}, {action})")
    return result[-1]

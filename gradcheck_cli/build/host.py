"""Builds with the system's C++ compiler, and runs kernels on the CPU."""

from __future__ import annotations

import ctypes
import os
import platform
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from gradcheck_cli.build import BuildError
from gradcheck_cli.build.cache import cached
from gradcheck_cli.build.launch import Launcher, pack_launch

_FLAGS = ("-std=c++17", "-g", "-O2", "-shared", "-fPIC")
_INSTALL = (
    "Install one (Debian or Ubuntu: apt install g++; Fedora: dnf install gcc-c++; "
    "macOS: xcode-select --install), or point CXX at one."
)


def build_library(source: Path, flags: Sequence[str] = ()) -> Path:
    """A cached shared library with debug info. `source` is compiled as C++ whatever its suffix."""
    source = source.resolve()
    # Flags come last, so that they can override ours and name libraries.
    command = [*_compiler(), *_FLAGS, "-x", "c++", str(source), *flags]

    def compile_to(target: Path) -> None:
        result = subprocess.run(
            [*command, "-o", str(target)], capture_output=True, text=True, errors="replace", check=False
        )
        if result.returncode != 0:
            raise BuildError(f"{command[0]} could not compile {source} as C++17.\n{result.stderr.strip()}")

    # A home directory may be shared between unlike machines.
    return cached(source, [platform.system(), platform.machine(), *command], ".so", compile_to)


def _compiler() -> list[str]:
    if chosen := shlex.split(os.environ.get("CXX", "")):
        if program := shutil.which(chosen[0]):
            return [program, *chosen[1:]]
        raise BuildError(f"CXX names {chosen[0]}, but there is no such C++ compiler. {_INSTALL}")
    for name in ("c++", "g++", "clang++"):
        if program := shutil.which(name):
            return [program]
    raise BuildError(f"No C++ compiler was found. {_INSTALL}")


class HostModule:
    def __init__(self, source: Path, flags: Sequence[str]) -> None:
        library = build_library(source, flags)
        try:
            self._library = ctypes.CDLL(str(library))
        except OSError as error:
            raise BuildError(f"cannot load {library}: {error}. Delete it to have it rebuilt.") from error

    def launcher(self, kernel: str) -> Launcher:
        """A launcher for the function that the source exports with KERNEL(kernel)."""
        function = self._library[f"{kernel}_kernel"]

        def launch(threads: int, addresses: Sequence[int], shape: bytes) -> None:
            if function(pack_launch(threads, addresses, shape)) != 0:
                raise RuntimeError(
                    f"launching {kernel} failed: the system gave no entropy to shuffle its blocks"
                )

        return launch

"""Compiles CUDA source with NVRTC, which needs neither a toolkit nor a GPU."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gradcheck_cli.build import BuildError
from gradcheck_cli.build.cache import cached
from gradcheck_cli.system.environment import torch_toolkit


def install_bindings(extra: str = "") -> str:
    """Returns the command that installs the cuda-bindings of torch's own CUDA version."""
    major = (torch_toolkit() or "").partition("cuda")[2]
    if major == "11":
        return f"move to a torch for CUDA 12 or later, then pip install 'cuda-bindings{extra}'"
    return f"pip install 'cuda-bindings{extra}{f'=={major}.*' if major else ''}'"


def build_cubin(source: Path, architecture: str, flags: Sequence[str] = ()) -> Path:
    """A cached cubin with line info, for an architecture such as "sm_90"."""
    source = source.resolve()
    nvrtc, version = _load_nvrtc()
    options = ["-std=c++17", "-lineinfo", f"-arch={architecture}", f"-I{source.parent}", *flags]

    def compile_to(target: Path) -> None:
        # compute-sanitizer reports the program's name as the file.
        program = _checked(nvrtc.nvrtcCreateProgram(source.read_bytes(), os.fsencode(source), 0, [], []))
        try:
            (status,) = nvrtc.nvrtcCompileProgram(program, len(options), list(map(os.fsencode, options)))
            if status:
                log = bytes(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
                _checked(nvrtc.nvrtcGetProgramLog(program, log))
                text = log.rstrip(b"\0").decode(errors="replace").strip()
                raise BuildError(f"NVRTC {version} could not compile {source} for {architecture}.\n{text}")
            cubin = bytes(_checked(nvrtc.nvrtcGetCUBINSize(program)))
            _checked(nvrtc.nvrtcGetCUBIN(program, cubin))
            target.write_bytes(cubin)
        finally:
            nvrtc.nvrtcDestroyProgram(program)

    return cached(source, [version, *options], ".cubin", compile_to)


def _load_nvrtc() -> tuple[Any, str]:
    try:
        from cuda.bindings import nvrtc

        _, major, minor = nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError) as error:
        raise BuildError(
            f"NVRTC is needed to build kernels for a GPU, and did not load ({error}). "
            f"To get it, {install_bindings('[all]')}"
        ) from error
    return nvrtc, f"{major}.{minor}"


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise BuildError(f"NVRTC failed with {result[0].name}")
    return result[-1]

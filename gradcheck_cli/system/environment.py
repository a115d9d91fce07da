"""The installation and the environment variables, as far as they are known without importing torch."""

from __future__ import annotations

import importlib.util
import os
import platform
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path

from gradcheck_cli.version import __version__

# Torch sets CUDA_MODULE_LOADING itself, so it is nobody's choice.
_DRIVER_VARIABLE = re.compile(r"CUDA_(?!MODULE_LOADING$)|HIP_|ROCR_")

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries the bundled kernels and configs inside the package. A checkout keeps them beside it.
_ROOT = _PACKAGE / "_bundled" if (_PACKAGE / "_bundled").is_dir() else _PACKAGE.parent
KERNELS_DIR = _ROOT / "kernels"
CONFIGS_DIR = _ROOT / "configs"


def driver_variables() -> dict[str, str]:
    """Returns the variables that a GPU's driver reads once, as it starts, such as CUDA_VISIBLE_DEVICES."""
    return {name: value for name, value in os.environ.copy().items() if _DRIVER_VARIABLE.match(name)}


def set_driver_variables(variables: Mapping[str, str]) -> None:
    """Sets these driver variables, and unsets the others."""
    for name in driver_variables().keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables)


@contextmanager
def driver_variables_set(variables: Mapping[str, str]) -> Iterator[None]:
    usual = driver_variables()
    set_driver_variables(variables)
    try:
        yield
    finally:
        set_driver_variables(usual)


def torch_toolkit() -> str | None:
    """Returns what the installed torch was built for: "rocm", "cuda12" and so on, or None for no GPU."""
    found = importlib.util.find_spec("torch")
    file = Path(found.origin).with_name("version.py") if found and found.origin else None
    text = file.read_text("utf-8") if file and file.is_file() else ""
    majors = dict(re.findall(r"^(cuda|hip)\b.*= *['\"](\d+)", text, re.MULTILINE))
    return "rocm" if "hip" in majors else f"cuda{majors['cuda']}" if majors else None


def installed_environment() -> dict[str, str]:
    """Returns the versions for a report. Without importing torch, the device is unknown."""
    # A torch that is only on the path, such as a source tree, has no metadata.
    torch = next((found.version for found in metadata.distributions(name="torch")), "unknown")
    return {
        "torch": torch,
        "device": "unknown",
        "python": platform.python_version(),
        "gradcheck_doctor": __version__,
    }

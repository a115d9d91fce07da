"""The global switches that choose torch's kernels and their precision.

The public ones will not do: torch's test harness freezes them, and the older ones raise once a newer one
disagrees with them.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import torch

from gradcheck_cli.torch_internals import internal

# Each has a getter and a setter of its own, in the releases that know it.
_SWITCHES = (
    "cudnn_enabled",
    "cudnn_benchmark",
    "cudnn_deterministic",
    "mkldnn_enabled",
    "mkldnn_deterministic",
    "cublas_allow_fp16_reduced_precision_reduction",
    "cublas_allow_bf16_reduced_precision_reduction",
    "cublas_allow_fp16_accumulation",
    "math_sdp_allow_fp16_bf16_reduction",
)
# The `fp32_precision` flags, each after those that it inherits from.
_FP32_FLAGS = (
    ("generic", "all"),
    *((backend, op) for backend in ("cuda", "mkldnn") for op in ("all", "matmul", "conv", "rnn")),
)

Fp32Flags = dict[tuple[str, str], str]


@dataclass(frozen=True)
class Precision:
    switches: dict[str, Any]
    matmul: str  # "highest", "high" or "medium"
    cudnn_tf32: bool
    fp32: Fp32Flags  # empty before torch 2.9

    @classmethod
    def now(cls) -> Precision:
        switches = {name: _get(name) for name in _SWITCHES if hasattr(torch._C, f"_get_{name}")}
        has_fp32_flags = hasattr(torch._C, "_get_fp32_precision_getter")
        fp32 = {flag: _get("fp32_precision_getter", *flag) for flag in _FP32_FLAGS if has_fp32_flags}
        return cls(switches, _matmul_precision(fp32), _older_flag("cudnn_allow_tf32", fp32, "conv"), fp32)

    def adopt(self) -> None:
        """Sets whatever differs. The older flags go first, since setting one overwrites newer ones."""
        before = Precision.now()
        for name, value in self.switches.items():
            if value != before.switches[name]:
                _set(name, *(value if isinstance(value, tuple) else [value]))
        if self.matmul != before.matmul:
            torch.set_float32_matmul_precision(self.matmul)
        if self.cudnn_tf32 != before.cudnn_tf32:
            _set("cudnn_allow_tf32", self.cudnn_tf32)
        for flag, value in self.fp32.items():
            if value != _get("fp32_precision_getter", *flag):
                _set("fp32_precision_setter", *flag, value)


@contextmanager
def full_float32() -> Iterator[None]:
    """Keeps float32 matrix products and convolutions from running in TF32 or bfloat16."""
    usual = Precision.now()
    fp32 = {flag: value if flag[1] == "all" else "ieee" for flag, value in usual.fp32.items()}
    replace(usual, matmul="highest", cudnn_tf32=False, fp32=fp32).adopt()
    try:
        yield
    finally:
        usual.adopt()


def _get(name: str, *arguments: str) -> Any:
    return internal(f"torch._C:_get_{name}")(*arguments)


def _set(name: str, *arguments: object) -> None:
    internal(f"torch._C:_set_{name}")(*arguments)


def _older_flag(name: str, fp32: Fp32Flags, op: str) -> bool:
    """Returns an `allow_tf32`. Torch refuses to when it disagrees with the newer flag, which tells too."""
    with suppress(RuntimeError):
        return bool(_get(name))
    if op == "conv" and (fp32["cuda", "conv"] == "tf32") != (fp32["cuda", "rnn"] == "tf32"):
        return True  # it is refused whatever it is, so the default will do
    return fp32["cuda", op] != "tf32"


def _matmul_precision(fp32: Fp32Flags) -> str:
    with suppress(RuntimeError):
        return torch.get_float32_matmul_precision()
    if not _older_flag("cublas_allow_tf32", fp32, "matmul"):
        return "highest"
    return "high" if fp32["mkldnn", "matmul"] == "bf16" else "medium"  # the one that oneDNN's flag is not

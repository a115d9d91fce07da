"""Keeps a cold run of the released kernels short. It changes no kernel's code.

Liger and FLA start CUDA as they load, so no worker can inherit their import. The ops therefore import them at
the first call, and the slow imports that need no GPU are made here, once for all workers.
"""

import sys

import torch._dynamo
import torch.distributed.tensor  # noqa: F401
from triton.runtime.autotuner import Autotuner
from triton.runtime.cache import triton_key

# Liger needs neither, but spends seconds on each if it is installed.
sys.modules.update(peft=None, transformers=None)

triton_key()  # a hash of the compiler, which Triton remembers

_with_all_configs = Autotuner.__init__


def _with_first_config(self, fn, arg_names, configs, *args, **kwargs):
    """Autotuning compiles up to 30 versions of a kernel, which takes minutes."""
    _with_all_configs(self, fn, arg_names, configs[:1], *args, **kwargs)


Autotuner.__init__ = _with_first_config

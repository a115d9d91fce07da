"""Keeps a cold run of the released kernels short. It changes no kernel's code."""

import sys

from triton.runtime.autotuner import Autotuner

# Liger needs neither, but spends seconds on each if it is installed.
sys.modules.update(peft=None, transformers=None)

_with_all_configs = Autotuner.__init__


def _with_first_config(self, fn, arg_names, configs, *args, **kwargs):
    """Autotuning compiles up to 30 versions of a kernel, which takes minutes."""
    _with_all_configs(self, fn, arg_names, configs[:1], *args, **kwargs)


Autotuner.__init__ = _with_first_config

"""What torch keeps private about its transforms, its compiler and its streams."""

from __future__ import annotations

import ast
import contextlib
import pickle
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor

from gradcheck_cli.torch_internals import internal, private

_CONFIGS = ("torch._dynamo.config", "torch._functorch.config", "torch._inductor.config")
_GPU_CYCLES_PER_SECOND = 2e9


def prototype_vmap(function: Callable[..., Any]) -> Any:
    """Returns the function under the older vmap, which gradcheck's batched checks use."""
    return internal("torch._vmap_internals:_vmap")(function)


def keep_stream_busy(seconds: float) -> None:
    """Queues a kernel that spins for about this long on the GPU's current stream."""
    internal("torch.cuda:_sleep")(int(seconds * _GPU_CYCLES_PER_SECOND))


def leaf_of(node: Any) -> Tensor | None:
    """Returns the tensor into whose `grad` this node accumulates, or None for another node."""
    return node.variable if isinstance(node, internal("torch._C:_functions.AccumulateGrad")) else None


@contextlib.contextmanager
def compiling_afresh() -> Iterator[None]:
    """Makes torch.compile act as in a new program, and draw the random numbers that eager mode does.

    Its caches of graphs are off, since their keys leave out a custom op's fake kernel and backward.
    """
    wanted: dict[str, dict[str, object]] = {
        "torch._dynamo.config": {
            "automatic_dynamic_shapes": True,
            "cache_size_limit": sys.maxsize,
            "accumulated_cache_size_limit": sys.maxsize,
            "suppress_errors": False,
        },
        "torch._functorch.config": {"enable_autograd_cache": False},
        "torch._inductor.config": {"fx_graph_cache": False, "fallback_random": True, "compile_threads": 1},
    }
    with contextlib.ExitStack() as stack:
        for name, settings in wanted.items():
            config = internal(name)
            stack.enter_context(config.patch({k: v for k, v in settings.items() if hasattr(config, k)}))
        yield


def changed_compiler_settings() -> dict[str, dict[str, object]]:
    """Returns, by module, the plain settings of torch.compile that the program has changed.

    They decide what a compiled function computes, and neither a new process nor a new thread inherits them.
    """
    changed: dict[str, dict[str, object]] = {}
    for name in filter(sys.modules.__contains__, _CONFIGS):
        for key, value in re.findall(
            rf"(?m)^{name}\.(\S+) = (.+)$", private(internal(name), "codegen_config")()
        ):
            with contextlib.suppress(ValueError, SyntaxError):  # a function or another object
                plain = ast.literal_eval(value)
                changed.setdefault(name, {})[key] = plain
    return changed


def adopt_compiler_settings(settings: Mapping[str, dict[str, object]]) -> None:
    for name, values in settings.items():
        private(internal(name), "load_config")(pickle.dumps(values))

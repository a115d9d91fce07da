"""Ops that misuse memory in one chosen way, and correct ops that only look as if they did."""

import ctypes
import itertools
import random
from pathlib import Path

import numpy as np
import torch

from gradcheck_cli.build.host import build_library

_library = ctypes.CDLL(str(build_library(Path(__file__).with_name("kernels.cpp"))))
_calls = itertools.count()
_cache = {}
_private = np.random.default_rng()


def native(kernel, *arguments):
    _library[kernel](
        *(
            ctypes.c_void_p(value.data_ptr())
            if isinstance(value, torch.Tensor)
            else ctypes.c_long(value or 0)
            for value in arguments
        )
    )


class Hooked(torch.autograd.Function):
    """x * w, which shows its tensors to a hook in each direction."""

    @staticmethod
    def forward(ctx, x, w, in_forward, in_backward):
        ctx.save_for_backward(x, w)
        ctx.hook = in_backward
        y = x * w
        in_forward(y)
        return y

    @staticmethod
    def backward(ctx, g):
        x, w = ctx.saved_tensors
        gx, gw = g * w, (g * x if ctx.needs_input_grad[1] else None)
        ctx.hook(g, gx, gw)
        return gx, gw, None, None


def hooked(x, w, forward=lambda y: None, backward=lambda g, gx, gw: None):
    return Hooked.apply(x, w, forward, backward)


def stray(x, w, mask, tensor, kernel, side):
    def touch(name, memory):
        if name == tensor:
            native(kernel, memory, -1 if side == "start" else memory.untyped_storage().nbytes())

    def forward(y):
        scratch = x.new_zeros(2, 3)
        for name, memory in {"w": w, "mask": mask, "output": y, "scratch": scratch}.items():
            touch(name, memory)

    return hooked(x, w, forward, lambda g, gx, gw: (touch("cotangent", g), touch("gradient", gw)))


def dense_cotangent(x, w):
    return hooked(x, w, backward=lambda g, gx, gw: native("copy", g, torch.empty_like(x), x.nbytes))


def null_gradient(x, w):
    return hooked(x, w, backward=lambda g, gx, gw: native("peek", gw, 0))


def aborts(x, w):
    return hooked(x, w, lambda y: native("give_up"))


def aligned(x, w, offset=0):
    return hooked(x, w, lambda y: native("aligned_peek", x, offset))


def refuses_misalignment(x, w, overrun=None):
    assert x.data_ptr() % 64 == 0
    y = torch.empty_like(x)
    native("copy", x, y, x.nbytes + (overrun == "write"))
    if overrun == "read":
        native("copy", x[1:], y, x.nbytes)
    return x * w + y


def overruns_cached_table(x, w):
    table = _cache.setdefault("table", torch.ones(5))
    return hooked(x, w, lambda y: native("peek", table, table.nbytes))


@torch.library.custom_op("memory_tests::overrun", mutates_args=())
def _overrun(x: torch.Tensor) -> torch.Tensor:
    native("poke", x.new_zeros(11), 11 * x.itemsize)
    return x.clone()


def overruns_in_custom_op(x, w):
    return x * w + _overrun(x.detach())


def overruns_resized(x, w):
    scratch = x.new_zeros(2).resize_(9)
    return hooked(x, w, lambda y: native("peek", scratch, scratch.nbytes))


def adds_into_empty(x, w):
    spare, accumulator = torch.empty(4), x.new_empty(len(x))
    spare.zero_()
    return x * w + accumulator


def adds_into_numpy_empty(x, w):
    return x * w + torch.from_numpy(np.empty(len(x)))


def maximum_of_empty(x, w):
    return torch.fmax(x.new_empty(len(x)), (x * w).abs())


def unwritten_index(x, w):
    return (x * w)[torch.empty(3, dtype=torch.int64)]


def unwritten_offset(x, w):
    return hooked(x, w, lambda y: native("peek", x, 2**40 * int(torch.empty((), dtype=torch.int32))))


def unwritten_when_frozen(x, w):
    return hooked(x, w, backward=lambda g, gx, gw: gw is None and gx.add_(torch.empty_like(gx)))


def noisy_and_unwritten(x, w):
    return adds_into_empty(x, w) + 1e-13 * random.SystemRandom().random()


def _workspace(x):
    return torch.empty_like(x).copy_(x)


def races(x, w):
    return _workspace(x) * w + random.SystemRandom().randrange(3) * torch.arange(len(x)) * 1.5


def alternates(x, w, period):
    return _workspace(x) * w + (next(_calls) % period == 0)


def drifts(x, w):
    return _workspace(x) * w + next(_calls)


def draws(x, w):
    return _workspace(x) * w * torch.rand_like(x) + _private.random()


def nan_gradient(x, w):
    return (_workspace(x) * w * 0).sqrt()


def mutates_input(x, w):
    x.data.mul_(2)
    return _workspace(x) * w


def caches(x, w):
    table = _cache.setdefault("table", torch.empty(len(x)).fill_(2))
    if not (table == 2).all():
        native("give_up")
    return x * w * table


class _WithWorkspace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        workspace = x.new_empty(16)
        ctx.mark_non_differentiable(workspace)
        return 2 * x, workspace

    @staticmethod
    def backward(ctx, g, _):
        return 2 * g


def returns_workspace(x, w):
    return _WithWorkspace.apply(x * w)


def inside_its_storage(x, w):
    return hooked(x, w, lambda y: native("peek", x[1:3], -1))


def raises(x, w):
    raise ValueError("no such mode")


def adds_native_empty(x, w):
    shim = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"))
    functions = [shim[f"aoti_torch_{name}"] for name in ("empty_strided", "call_dispatcher", "get_data_ptr")]
    return hooked(x, w, forward=lambda y: _library.read_fresh(*functions, ctypes.c_void_p(y.data_ptr())))

"""Every use of what torch keeps private.

Nothing is looked up before it is needed, so a torch that lacks one of these still imports this package.
tests/test_torch_internals.py holds each function to what it promises.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import operator
import pkgutil
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

# It takes a second to import, and most ops never need it.
COMPILER = "torch._dynamo"
# Their objects stand for something registered or compiled, which a copy would lack.
REGISTERING_MODULES = ("torch._library.", "torch.library", f"{COMPILER}.")

Handler = Callable[[Any, Any, Any], Any]  # gets an operator with its args and kwargs, and runs it


class TorchChanged(RuntimeError):
    """This torch lacks something that we rely on, which is no fault of the op's."""


@functools.cache
def internal(name: str) -> Any:
    """Returns what "module:attribute" names."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise TorchChanged(f"torch {torch.__version__} has no {name}") from error


def private(owner: Any, name: str) -> Any:
    """Returns an attribute of one of torch's objects."""
    try:
        return operator.attrgetter(name)(owner)
    except AttributeError as error:
        raise TorchChanged(f"torch {torch.__version__} has no {type(owner).__name__}.{name}") from error


def preload() -> None:
    """Imports what autograd would on its first backward, which takes half a second."""
    with contextlib.suppress(ImportError):
        importlib.import_module("torch.fx.experimental.symbolic_shapes")


def pytree() -> Any:
    """Returns torch's module for nested containers."""
    return internal("torch.utils._pytree")


# The compiler


def has_compiled() -> bool:
    """Whether torch.compile has been at work in this process."""
    if COMPILER not in sys.modules:
        return False
    return bool(private(internal("torch._dynamo:convert_frame"), "FRAME_COUNTER"))


def keep_compiling() -> None:
    """Gives each of the probes' layouts its own compiled variant.

    Otherwise they would make the compiler generalise a function, and in the end run it eagerly.
    """
    if COMPILER in sys.modules:
        config = internal("torch._dynamo:config")
        config.cache_size_limit = config.accumulated_cache_size_limit = sys.maxsize
        config.automatic_dynamic_shapes = False


# Dispatch modes


@functools.cache
def _mode_class(compiler_loaded: bool) -> Any:
    def dispatch(self: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.handle(func, args, kwargs or {})

    # Torch would hide the mode from its compiler itself, but imports the compiler to do so.
    hide = internal("torch._compile:_disable_dynamo") if compiler_loaded else lambda function: function
    members = {
        "__torch_dispatch__": hide(dispatch),
        "_should_skip_dynamo": classmethod(lambda cls: False),
        "supports_higher_order_operators": True,
        # Otherwise the compiler skips, for good, each function that it first meets under the mode.
        "ignore_compile_internals": classmethod(lambda cls: True),
    }
    return type("Mode", (internal("torch.utils._python_dispatch:TorchDispatchMode"),), members)


def intercepting_operators(handle: Handler) -> Any:
    """Returns a context in which `handle` runs each operator in torch's place."""
    mode = _mode_class(COMPILER in sys.modules)()
    mode.handle = handle
    return mode


def not_intercepting() -> Any:
    if not internal("torch._C:_len_torch_dispatch_stack")():
        return contextlib.nullcontext()
    return internal("torch.utils._python_dispatch:_disable_current_modes")()


def run_operator(func: Any, args: Any, kwargs: Any) -> Any:
    """Runs an operator from a handler."""
    with _lazy_bits_honoured():
        return func(*args, **kwargs)


def run_kernel_intercepted(
    handle: Handler, func: Any, tensors: Sequence[Tensor], args: Any, kwargs: Any
) -> Any:
    """Runs a registered operator's kernel from a handler, and intercepts the operators inside it too."""
    keys = functools.reduce(operator.or_, map(internal("torch._C:_dispatch_keys"), tensors))
    below_python = internal("torch._C:_dispatch_keyset_full_after")(internal("torch._C:DispatchKey.Python"))
    with _lazy_bits_honoured(), intercepting_operators(handle):
        return private(func, "redispatch")(keys & below_python, *args, **kwargs)


@contextlib.contextmanager
def _lazy_bits_honoured() -> Iterator[None]:
    """Turns on keys that a mode runs without. Kernels make conjugate, negated and zero tensors themselves."""
    excluded, keys = internal("torch._C:_SetExcludeDispatchKeyGuard"), internal("torch._C:DispatchKey")
    with excluded(keys.Conjugate, False), excluded(keys.Negative, False), excluded(keys.ZeroTensor, False):
        yield


# Operators


def is_overload(value: object) -> bool:
    return issubclass(type(value), internal("torch._ops:OpOverload"))


def is_operator(value: object) -> bool:
    """Whether this is an operator under torch.ops, or one of its overloads."""
    return is_overload(value) or issubclass(type(value), internal("torch._ops:OpOverloadPacket"))


def is_operator_namespace(value: object) -> bool:
    return issubclass(type(value), internal("torch._ops:_OpNamespace"))


def schema_of(fn: Any) -> Any:
    """Returns the schema of an overload, of an operator with only one, or of a custom_op; otherwise None."""
    if is_operator(fn) and not is_overload(fn) and len(fn.overloads()) == 1:
        fn = getattr(fn, fn.overloads()[0])
    fn = fn if is_overload(fn) else getattr(fn, "_opoverload", None)
    return private(fn, "_schema") if is_overload(fn) else None


def registered_operators() -> list[str]:
    """Returns each as "namespace::name.overload"."""
    return list(internal("torch._C:_dispatch_get_all_op_names")())


def kernel_table(name: str) -> str:
    return str(internal("torch._C:_dispatch_dump")(name))


# Tensors and modules


def is_zero_tensor(tensor: Tensor) -> bool:
    """Whether this is one of autograd's zeros, which have no storage."""
    return bool(internal("torch:Tensor._is_zerotensor")(tensor))


def set_lazy_bits(tensor: Tensor, like: Tensor) -> Tensor:
    """Marks the tensor, in place, as lazily conjugated or negated where `like` is."""
    internal("torch._C:_set_conj")(tensor, like.is_conj())
    internal("torch._C:_set_neg")(tensor, like.is_neg())
    return tensor


def coo_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Returns a COO tensor's indices and values, even if it is not coalesced."""
    return private(tensor, "_indices")(), private(tensor, "_values")()


def storage_at(address: int, device: torch.device, nbytes: int) -> torch.UntypedStorage:
    """Returns a storage over bytes that it does not own."""
    make = internal("torch._C:_construct_storage_from_data_pointer")
    storage: torch.UntypedStorage = make(address, device, nbytes)
    return storage


def tensor_stores(module: torch.nn.Module) -> tuple[Any, Any]:
    """Returns the mappings that hold the module's own parameters and its own buffers."""
    return private(module, "_parameters"), private(module, "_buffers")


def convert_tensors(module: torch.nn.Module, convert: Callable[[Tensor], Tensor]) -> None:
    private(module, "_apply")(convert)


def gpu_bytes_in_tensors() -> int:
    """Returns what is allocated on the current GPU, without the workspace that a first matmul makes."""
    if not torch.cuda.is_initialized():
        return 0
    internal("torch._C:_cuda_clearCublasWorkspaces")()
    return torch.cuda.memory_allocated()


def current_stream_handle(gpu: int) -> int:
    """Returns the driver's handle. torch.cuda.current_stream() costs more than a launch."""
    return int(internal("torch._C:_cuda_getCurrentRawStream")(gpu))


# Autograd


def running_node() -> Any:
    """Returns the node whose backward is running, or None."""
    return internal("torch._C:_current_autograd_node")()


def is_under_no_grad() -> bool:
    """Whether the user has turned gradients off. Inside a Function's forward, forward mode is off too."""
    return not torch.is_grad_enabled() and bool(internal("torch._C:_is_fwd_grad_enabled")())


def python_backward(node: Any) -> Any:
    """Returns the `backward` of the autograd.Function that made this node, or None for another node."""
    return getattr(getattr(node, "_forward_cls", None), "backward", None)


def forward_stack(node: Any) -> str:
    """Returns the traceback that anomaly mode recorded as it made this node."""
    return "".join(node.metadata.get("traceback_", ()))


def run_stock_cotangent_checks(op: Any, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
    """Runs gradcheck's checks with zero and undefined cotangents alone. Raises what they raise."""
    internal("torch.autograd.gradcheck:_test_backward_mul_by_grad_output")(outputs, inputs, False)
    internal("torch.autograd.gradcheck:_test_undefined_backward_mode")(op, outputs, inputs)

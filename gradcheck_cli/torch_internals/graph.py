"""What a scan needs of torch's private side: a way into every call, node and backward pass."""

from __future__ import annotations

import contextlib
import functools
import re
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.autograd.function import BackwardCFunction

from gradcheck_cli.torch_internals import internal, private

TRACE_RULES = "torch._dynamo.trace_rules"
MODULE_CALL = "_call_impl"  # the frame of a module's call, whose `self` is that module
MODULE_HOOK = "BackwardHookFunction"  # marks where a module's backward hooks run

_BUILT_IN = ("aten", "prim", "prims", "profiler", "inductor", "quantized", "mkldnn", "onednn")

Around = Callable[..., Any]  # gets the original function, and then its arguments
Undo = Callable[[], None]


def surround(owner: Any, name: str, around: Around) -> Undo:
    """Sends each call of a function or method through `around`."""
    original = private(owner, name)

    @functools.wraps(original)
    def surrounded(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        return around(original, *args, **kwargs)

    setattr(owner, name, surrounded)
    return lambda: setattr(owner, name, original)


_liftable: dict[tuple[Any, str], tuple[Any, Any]] = {}  # the original and its replacement
_contexts_for_compiler: list[Callable[[], contextlib.AbstractContextManager[None]]] = []


def surround_uncompiled(owner: Any, name: str, around: Around) -> Undo:
    """The same for a function that the compiler must find as it is; see `as_the_compiler_knows_it`."""
    original, undo = private(owner, name), surround(owner, name, around)
    _liftable[owner, name] = original, private(owner, name)

    def forget() -> None:
        del _liftable[owner, name]

    return together([undo, forget])


def around_compiled_calls(context: Callable[[], contextlib.AbstractContextManager[None]]) -> Undo:
    _contexts_for_compiler.append(context)
    return lambda: _contexts_for_compiler.remove(context)


@contextlib.contextmanager
def as_the_compiler_knows_it() -> Iterator[None]:
    """Takes off what would change or break a compilation."""
    lifted = [place for place, (original, _) in _liftable.items() if getattr(*place) is not original]
    for place in lifted:
        setattr(*place, _liftable[place][0])
    try:
        with contextlib.ExitStack() as stack:
            for context in _contexts_for_compiler:
                stack.enter_context(context())
            yield
    finally:
        for place in _liftable.keys() & lifted:
            setattr(*place, _liftable[place][1])


def together(undos: list[Undo]) -> Undo:
    def undo() -> None:
        for each in undos:
            each()

    return undo


# Calls


def apply_function(function: type[Function], *args: Any, **kwargs: Any) -> Any:
    """Calls torch's own `apply`, past any that the class has itself."""
    return vars(Function)["apply"].__get__(None, function)(*args, **kwargs)


def surround_functions(around: Around) -> Undo:
    """Sends each Function's `apply` through `around`, which also gets the class, the args and the kwargs."""
    original = vars(Function)["apply"]

    def apply(cls: type[Function], /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        return around(original.__get__(None, cls), cls, args, kwargs)

    Function.apply = classmethod(apply)  # type: ignore[assignment, method-assign]
    return lambda: setattr(Function, "apply", original)


def is_built_in_operator(operator: Any) -> bool:
    return private(operator, "__module__").rpartition(".")[2] in _BUILT_IN


def surround_operators(around: Around) -> Undo:
    """The same for each operator under torch.ops that is not torch's own."""

    def call(original: Any, operator: Any, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if is_built_in_operator(operator):
            return original(operator, *args, **kwargs)
        return around(functools.partial(original, operator), operator, args, kwargs)

    kinds = (internal("torch._ops:OpOverload"), internal("torch._ops:OpOverloadPacket"))
    return together([surround(kind, "__call__", call) for kind in kinds])


def on_testing_number(see: Callable[[Any], None]) -> Undo:
    """Shows each tensor that is turned into a Python number, or tested for NaN."""

    def testing(original: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if args and not torch.compiler.is_compiling():
            see(args[0])
        return original(*args, **kwargs)

    tests = ("isnan", "isfinite")
    undos = [surround(Tensor, name, testing) for name in ("item", "__float__", *tests)]
    for name in tests:
        undos.append(surround(torch, name, testing))
        internal("torch.jit._builtins:_register_builtin")(getattr(torch, name), f"aten::{name}")
    return together(undos)


def surround_backward(around: Around) -> Undo:
    """Sends `backward` and `autograd.grad` through `around`: roots, cotangents, retain, create_graph, ..."""
    return surround(torch.autograd, "_engine_run_backward", around)


def is_torchs_own(function: type[Function]) -> bool:
    return function.__module__.partition(".")[0] == "torch"


def operator_name(operator: Any) -> str:
    """Returns "namespace::name"."""
    return str(operator).removesuffix(".default").replace(".", "::", 1)


def operator_of(function: type[Function]) -> str | None:
    """Returns the operator for whose `register_autograd` torch made this class, if it did."""
    made = re.fullmatch(r"GeneratedBackwardFor_(.+?)(?:_default)?", function.__name__)
    return made[1] if made else None


def registered_backward(operator: Any) -> Any:
    """Returns the backward of a custom_op, or None for another operator."""
    return getattr(
        internal("torch._library.custom_ops:OPDEFS").get(operator_name(operator)), "_backward_fn", None
    )


def is_plain(value: object) -> bool:
    """Whether this is a dense tensor with numbers of its own, unlike a tracer's or a transform's."""
    return (
        type(value) in (Tensor, torch.nn.Parameter)
        and isinstance(value, Tensor)
        and value.layout == torch.strided
        and not (value.is_meta or value.is_nested or value.is_quantized)
        and bool(internal("torch._C:_has_storage")(value))
        and not internal("torch._C._functorch:is_functorch_wrapped_tensor")(value)
        and not internal("torch:_is_functional_tensor")(value)
        and bool(value.untyped_storage().nbytes() or not value.numel())  # FSDP frees it under a living tensor
    )


def is_traced(tensor: Tensor) -> bool:
    """Whether the compiler made this tensor to stand for a real one."""
    return bool(internal("torch._subclasses.fake_tensor:is_fake")(tensor))


def shares_memory(first: Tensor, second: Tensor) -> bool:
    return bool(internal("torch._C:_is_alias_of")(first, second))


def version_of(tensor: Tensor) -> int:
    return int(private(tensor, "_version"))


# Nodes


def keep_origins(origin: Callable[[], list[str]]) -> Undo:
    """Has autograd keep what `origin` returns with each new node, as that node's traceback.

    This is anomaly mode with a cheaper traceback and no test for NaN. The script sees its own setting.
    """
    switch, asked = torch.set_anomaly_enabled, [False, True]

    def ask(enabled: bool, check_nan: bool = True) -> None:
        asked[:] = enabled, check_nan
        switch(True, enabled and check_nan)

    def format_stack(whole_stack: Any) -> list[str]:
        lines = origin()
        if asked[0]:
            lines[:] = whole_stack()
        return lines

    ask(torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled())
    undos = [
        surround(torch, "set_anomaly_enabled", lambda _, *args, **kwargs: ask(*args, **kwargs)),
        surround(torch, "is_anomaly_enabled", lambda _: asked[0]),
        surround(torch, "is_anomaly_check_nan_enabled", lambda _: asked[1]),
        surround(internal("torch.fx.traceback"), "format_stack", format_stack),
    ]
    return together([*undos, lambda: switch(*asked)])


def origin_of(node: Any) -> Any:
    """Returns what was kept with the node. One that torch's own backward made has that node's origin."""
    parent = node.metadata.get("parent_")
    is_derived = parent is not None and not isinstance(parent, BackwardCFunction)
    return origin_of(parent) if is_derived else node.metadata.get("traceback_")


def function_of(node: Any) -> type[Function] | None:
    return getattr(node, "_forward_cls", None)


def is_leaf(node: Any) -> bool:
    return type(node).__name__ == "AccumulateGrad"


def nodes_between(results: Iterable[Tensor], given: Iterable[Tensor]) -> Iterator[Any]:
    """Yields the nodes that lead from the results back to the given tensors, without those tensors' own."""
    seen = {tensor.grad_fn for tensor in given}
    pending = [result.grad_fn for result in results]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            yield node
            pending += [following for following, _ in node.next_functions]


def is_cpp_node(node: Any) -> bool:
    """Whether a torch::autograd::Function made it."""
    return type(node).__name__ == "CppFunction" and "CppNode<" in node.name()


def is_built_in(node: Any) -> bool:
    return not isinstance(node, BackwardCFunction) and type(node).__name__ != "CppFunction"


def position_of(node: Any) -> int:
    """Returns a number that grows with each node that a thread makes."""
    return int(private(node, "_sequence_nr")())


def next_position() -> int:
    return int(internal("torch._C._autograd:_get_sequence_nr")())


def forward_of(node: Any) -> list[tuple[Any, list[Any]]]:
    """Returns the overloads that may have made one of torch's own nodes, each with its schema's arguments."""
    words = re.findall(r"[A-Z][a-z\d]*", re.sub(r"Backward\d*$", "", node.name()))
    name = "_".join(words).lower()
    packet = getattr(torch.ops.aten, name, None) or getattr(torch.ops.aten, f"_{name}", None)
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if name and packet else []
    schemas = [(overload, private(overload, "_schema")) for overload in overloads]
    return [(overload, schema.arguments) for overload, schema in schemas if not schema.is_mutable]


# The compiler


def hide_from_compiler(package: str) -> None:
    """Has the compiler run this package's functions as they are. Needs TRACE_RULES imported."""
    internal(f"{TRACE_RULES}:add")(package)


@contextlib.contextmanager
def outside_compiler() -> Iterator[None]:
    """Keeps a compiled function that is on the stack from compiling what is called here."""
    switch = internal("torch._C:_dynamo.eval_frame.set_eval_frame")
    before = switch(None)
    try:
        yield
    finally:
        switch(before)


def is_compiled(node: Any) -> bool:
    function = function_of(node)
    return function is not None and function.__module__.startswith("torch._functorch._aot_autograd")


def is_checkpoint(function: type[Function] | None) -> bool:
    """Whether this is the Function behind `checkpoint(..., use_reentrant=True)`."""
    name = isinstance(function, type) and f"{function.__module__}.{function.__name__}"
    return name == "torch.utils.checkpoint.CheckpointFunction"


def is_in_checkpoint() -> bool:
    frames = traceback.walk_stack(sys._getframe())
    return any(frame.f_globals.get("__name__") == "torch.utils.checkpoint" for frame, _ in frames)


def is_wrapper(module: torch.nn.Module) -> bool:
    """Whether torch put it around the user's model, to compile or to distribute that."""
    return type(module).__module__.startswith(("torch._dynamo", "torch.nn.parallel", "torch.distributed"))


def is_transformed(tensor: Tensor) -> bool:
    return bool(internal("torch._C._functorch:is_functorch_wrapped_tensor")(tensor))


def only_marks_the_graph(function: type[Function]) -> bool:
    """Whether torch passes tensors through it unchanged, so as to act when the backward gets there."""
    names = ("_DDPSink", "RegisterPostBackwardFunction", MODULE_HOOK)
    return function.__module__.startswith("torch.") and function.__name__ in names


def is_compiling_backward() -> bool:
    """Whether compiled autograd is on, which would trace any hook of ours."""
    return bool(
        getattr(sys.modules.get("torch._dynamo.compiled_autograd"), "compiled_autograd_enabled", False)
    )


def surround_func_grad(around: Around) -> Undo:
    """Sends `torch.func.grad` through `around`: the function, argnums, has_aux, the args and the kwargs."""
    return surround_uncompiled(internal("torch._functorch.eager_transforms"), "grad_and_value_impl", around)


def surround_vmap(around: Around) -> Undo:
    return surround_uncompiled(internal("torch._functorch.apis"), "vmap_impl", around)


def keep_fast_paths(is_only_ours: Callable[[], bool]) -> Undo:
    """Keeps a mode of ours from turning off attention's fused inference, which would round otherwise."""

    def asked(original: Any, *args: Any) -> Any:
        return not is_only_ours() and original(*args)

    undo = surround_uncompiled(torch.overrides, "has_torch_function", asked)
    internal("torch.jit._builtins:_register_builtin")(
        torch.overrides.has_torch_function, "aten::has_torch_function"
    )
    return undo

"""The tape of a training step. Whatever is detached or made without gradients enters it as a constant."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from gradcheck_cli.ops.generators import torch_states
from gradcheck_cli.ops.reach import Reach
from gradcheck_cli.scan.live.context import ScanContext
from gradcheck_cli.scan.live.samples import OpState
from gradcheck_cli.scan.step.regions import StepRegion, UntilBackward
from gradcheck_cli.tape import hooks
from gradcheck_cli.tape.copies import TapeFull, memory_of
from gradcheck_cli.tape.entries import Call, Kind, Value, leaves_in, tensors_in
from gradcheck_cli.tape.recording import Tape
from gradcheck_cli.torch_internals import calls, distributed, graph, not_intercepting

_SHARE_OF_MEMORY = 1 / 4
_MOST_CALLS_WITHOUT_GRADIENT = 20_000  # in a row. A solver takes fewer, and an evaluation may never end.
_LARGEST_FROZEN_COPY = 2**20  # bytes
_LEAVING_TORCH = ("item", "numpy", "tolist", "__float__", "__array__")
_WHOLE_FUNCTION = "the function"  # names a call that is replayed from its own Python code
_TRANSFORM = "a torch.func transform"
_PLAIN = (Tensor, bool, int, float, str, type(None), torch.dtype, torch.device)


@dataclass(frozen=True)
class CallContext:
    """What a call that is not plain reads beside its arguments."""

    holders: list[Any]
    reach: Reach
    state: OpState | None  # for its first call in a step. The others follow on from that.


def _unchanged(*args: Any) -> list[Tensor]:
    return tensors_in(args)


def _gradients(outputs: Any, cotangents: Any, inputs: Any) -> Any:
    return torch.autograd.grad(outputs, inputs, cotangents, create_graph=True, allow_unused=True)


def is_differentiation(call: Call) -> bool:
    """Whether it is an `autograd.grad` whose result is differentiated again, as in a gradient penalty."""
    return call.function is _gradients


def is_compiled(call: Call) -> bool:
    """Whether it has a plain twin. TorchScript and torch.func's transforms have none, and stay closed."""
    return call.kind is Kind.COMPILED and (
        call.uncompiled is not call.function or call.name == _WHOLE_FUNCTION
    )


def is_region(call: Call) -> bool:
    """Whether it hides calls that a replay can bring into the open."""
    return is_compiled(call) or graph.is_checkpoint(getattr(call.function, "__self__", None))


class StepTape(Tape):
    def __init__(
        self, scan: ScanContext, is_trained: Callable[[Tensor], bool], *, opens: bool = False
    ) -> None:
        """With `opens` it records a replay, and looks into checkpoints."""
        super().__init__()
        self._scan, self._is_trained, self._opens = scan, is_trained, opens
        self._undo: graph.Undo | None = None
        self.is_idle = False
        self.origin: object = None  # of the calls, in place of the stack's
        self.hooks_on_leaves: dict[int, object] = {}  # where each was registered, by the leaf's id
        self.cut_reads: dict[int, object] = {}  # leaves that a Function read, whose result has no gradient
        self.region: StepRegion | None = None  # the compiled function that is running
        self._cutting: object = None
        self.saw_input_gradient_used = False
        self.clear()

    def clear(self) -> None:
        self.calls, self.gave_up = [], None
        self._live.clear()
        self._sources, self._leaves = {}, {}
        self.hooks: dict[Value, object] = {}
        self.exits: dict[Value, object] = {}  # where values left torch
        self._reaches: dict[object, CallContext] = {}
        self._bytes, self._without_gradient, self._is_carrying = 0, 0, False

    def end_step(self) -> None:
        self._reaches = {}
        for leaf in self._leaves.values():
            self._recheck(leaf.leaf)

    def start(self) -> None:
        if self._undo is None:
            super().start()
            self._undo = graph.keep_fast_paths(lambda: calls.is_only_mode(self._mode))

    def stop(self) -> None:
        if self._undo is not None:
            super().stop()
            self._undo()
            self._undo = None

    @property
    def is_listening(self) -> bool:
        return self._undo is not None and not (self.is_idle or self.gave_up)

    def on_grad_access(self, tensor: Tensor) -> None:
        is_weight = isinstance(tensor, torch.nn.Parameter) or self._is_trained(tensor)
        if tensor.requires_grad and not (is_weight or self._scan.is_busy):
            self.saw_input_gradient_used = True

    def on_sensitive(self, doing: str) -> None:
        """Its copies are on the host, and it does not listen while a CUDA graph is captured."""

    def is_unchanged(self, source: Value, tensor: Tensor) -> bool:
        with not_intercepting():
            return super().is_unchanged(source, tensor)

    def _here(self) -> object:
        return self.origin or self._scan.sites.here()

    # Values

    def _value(self, tensor: Tensor) -> Value:
        if self._is_carrying and (tensor.is_leaf or not tensor.requires_grad):
            source, made = self._source(tensor), self._live.get(id(tensor))
            source.frozen_from = made[1] if made else None
            return source
        base = calls.base_of(tensor) if tensor.grad_fn and id(tensor) not in self._live else None
        # A view of a constant, which has since been filled with results.
        return self._target(tensor) if base is not None and id(base) in self._live else super()._value(tensor)

    def _target(self, tensor: Tensor) -> Value:
        if self._is_carrying and not tensor.requires_grad:
            self._live.pop(id(tensor), None)
        is_carrying, self._is_carrying = self._is_carrying, False
        if is_carrying and not tensor.requires_grad and (base := calls.base_of(tensor)) is not None:
            self._live.pop(id(base), None)
        try:
            return super()._target(tensor)
        finally:
            self._is_carrying = is_carrying

    def copy_of_source(self, tensor: Tensor) -> Tensor:
        is_frozen = isinstance(tensor, torch.nn.Parameter) and not tensor.requires_grad
        size = tensor.numel() * tensor.element_size()
        # FSDP frees what it has gathered.
        if (
            is_frozen
            and size > _LARGEST_FROZEN_COPY
            and not (self._is_trained(tensor) or distributed.has_fsdp())
        ):
            return tensor.detach()
        self._bytes += size
        if self._bytes > (bound := _SHARE_OF_MEMORY * memory_of(torch.device("cpu"))):
            raise TapeFull(f"its tensors outgrew the {bound / 2**30:.2g} GiB that a recording may take")
        return on_host(tensor)

    def copy_of_result(self, tensor: Tensor) -> None:
        return None

    # Calls

    def _is_off(self) -> bool:
        is_busy = self._scan.is_busy and not self._opens
        return self.is_idle or is_busy or torch.is_inference_mode_enabled()

    def torch_call(self, function: Any, traits: Any, args: Any, kwargs: Any) -> Any:
        __tracebackhide__ = True
        if self._is_off():
            return function(*args, **kwargs)
        given = tensors_in((args, kwargs))
        if not any(tensor.requires_grad or id(tensor) in self._live for tensor in given):
            return super().torch_call(function, traits, args, kwargs)
        if traits.name.startswith("register_") or traits.name in _LEAVING_TORCH:
            self._note_use(traits.name, given[0])
            return function(*args, **kwargs)
        if self._cutting:
            self.cut_reads |= {id(t): self._cutting for t in given if t.requires_grad and t.is_leaf}
        self._is_carrying = (
            torch.is_grad_enabled()
            and any(tensor.requires_grad for tensor in given)
            and traits.name not in ("detach", "data")
        )
        self._without_gradient = 0 if self._is_carrying else self._without_gradient + 1
        is_setup = not self.calls and not torch.is_grad_enabled()
        if is_setup or self._without_gradient > _MOST_CALLS_WITHOUT_GRADIENT:
            self._recheck(given[0])
            return function(*args, **kwargs)
        if distributed.is_collective(function):
            if traits.name not in distributed.IN_PLACE_COLLECTIVES:
                return function(*args, **kwargs)  # it fills other tensors, which are constants
            traits = traits._replace(writes=True)
        return super().torch_call(function, traits, args, kwargs)

    def _note_use(self, name: str, tensor: Tensor) -> None:
        if value := self.known_value(tensor):
            (self.exits if name in _LEAVING_TORCH else self.hooks)[value] = self._here()
        elif name not in _LEAVING_TORCH:
            self.hooks_on_leaves[id(tensor)] = self._here()

    def _begin(self, function: Any, name: str, kind: Kind, args: Any, kwargs: Any) -> Call:
        call = super()._begin(function, name, kind, args, kwargs)
        call.origin = self._here()
        if kind is not Kind.PLAIN and function not in (_unchanged, _gradients):
            call.state = self._surroundings(function, args, kwargs)
        return call

    def _surroundings(self, function: Any, args: Any, kwargs: Any) -> CallContext:
        holders = [
            self.region.function if self.region else getattr(function, "__self__", function),
            *(each for each in (*args, *kwargs.values()) if not isinstance(each, _PLAIN)),
        ]
        if self.region and (module := self._scan.sites.here().module):
            holders += [each for each in [module()] if isinstance(each, torch.jit.ScriptModule)]
        holders = [each for each in holders if not _is_only_data(each)]
        key = tuple((id(getattr(h, "__self__", h)), id(getattr(h, "__func__", None))) for h in holders)
        if known := self._reaches.get(key):
            return replace(known, state=None)
        reach = Reach(*holders)
        self._reaches[key] = CallContext(holders, reach, OpState(reach))
        return self._reaches[key]

    def hidden_leaves(self, call: Call, given: list[Tensor], results: list[Tensor]) -> list[Tensor]:
        if call.name == _TRANSFORM and self.region and not call.autocast:  # which reuses earlier casts
            start, nodes = self.region.start, graph.nodes_between(results, given)
            if any(graph.position_of(node) < start for node in nodes if not graph.is_leaf(node)):
                # It reads an activation that is no argument. A hidden input that is no leaf marks that.
                return [result for result in results if result.grad_fn][:1]
        if call.kind is Kind.COMPILED:
            return super().hidden_leaves(call, given, results)
        reached = call.state.reach.tensors.values() if call.state else ()
        return [tensor for tensor in reached if tensor.requires_grad and tensor.is_leaf]

    def whole_call(
        self, run: Any, function: Any, name: str, kind: Kind, args: Any, kwargs: Any, uncompiled: Any = None
    ) -> Any:
        __tracebackhide__ = True
        owner = getattr(function, "__self__", None) if kind is Kind.WRAPPER else None
        if self._opens and graph.is_checkpoint(owner):
            return args[0](*args[2:])
        needs_grad = any(tensor.requires_grad for tensor in leaves_in((args, kwargs), Tensor))
        self._is_carrying = torch.is_grad_enabled() and (needs_grad or kind is Kind.COMPILED)
        if kind is Kind.COMPILED:
            return self._compiled_call(run, function, name, args, kwargs, uncompiled)
        if self._is_off():
            return run(*args, **kwargs)
        if owner and graph.only_marks_the_graph(owner):
            function, kind = _unchanged, Kind.PLAIN
        elif torch.is_grad_enabled() and not needs_grad and isinstance(function, hooks.Applied):
            outer, self._cutting = self._cutting, self._cutting or self._here()
            try:
                return run(*args, **kwargs)
            finally:
                self._cutting = outer
        return super().whole_call(run, function, name, kind, args, kwargs)

    def _compiled_call(
        self, run: Any, function: Any, name: str, args: Any, kwargs: Any, original: Any
    ) -> Any:
        __tracebackhide__ = True
        if self._is_off():
            with self.paused():
                return run(*args, **kwargs)
        self.region = StepRegion(original)
        try:
            return super().whole_call(run, function, name, Kind.COMPILED, args, kwargs, original)
        finally:
            self.region = None

    def arguments_for(self, call: Call, args: Any, kwargs: Any) -> tuple[Any, Any]:
        if self.region:
            self.region.call, self.region.given = call, tensors_in((args, kwargs))
            self.region.generators = torch_states()
        return args, kwargs

    def _after_whole(
        self,
        call: Call,
        given: list[Tensor],
        versions: list[int],
        results: list[Tensor],
        states: list[Tensor] | None,
    ) -> None:
        super()._after_whole(call, given, versions, results, states)
        if call.name == graph.MODULE_HOOK:
            self.hooks |= dict.fromkeys(call.outputs, call.origin)
        if call.function is _unchanged:  # so that a later write is seen to reach the input as well
            for value, result, same, tensor in zip(call.outputs, results, call.inputs, given, strict=False):
                value.base = (
                    same.owner if value is not same and graph.shares_memory(result, tensor) else value.base
                )

    # Backward passes

    def roots_of(self, roots: Sequence[Tensor]) -> list[Value]:
        """Returns the values on which backward is being called, which may be inside a compiled function."""
        region = self.region
        self._is_carrying = False
        if not region or not region.call:
            return list(map(self._value, roots))
        function = UntilBackward(region.function, region.backwards)
        call = replace(
            region.call,
            function=function,
            uncompiled=function,
            name=_WHOLE_FUNCTION,
            outputs=[],
            position=len(self.calls),
        )
        call.hidden = list(map(self._source, super().hidden_leaves(call, region.given, list(roots))))
        self._end(call, region.given, list(roots), region.generators)
        region.backwards += 1
        return call.outputs

    def add_function(self, function: Any, args: Any, kwargs: Any, result: Tensor) -> Value:
        """Notes a call that has been made out of sight, as a region. It returns `result` alone."""
        self.region, self._is_carrying = StepRegion(function), True
        try:
            call = self._begin(function, _WHOLE_FUNCTION, Kind.COMPILED, args, kwargs)
        finally:
            self.region = None
        call.uncompiled, call.has_grad, call.outputs = function, True, [Value(result, call)]
        call.outputs[0].requires_grad = True
        self.calls.append(call)
        return call.outputs[0]

    def backward(self, run: Any, args: Any, kwargs: Any) -> Any:
        __tracebackhide__ = True
        roots, cotangents, _, creates_graph, inputs = args[:5]
        is_whole = all(isinstance(each, Tensor) for each in (*roots, *cotangents, *inputs))
        if creates_graph and is_whole and not kwargs.get("accumulate_grad") and not self._is_off():
            self._is_carrying = True
            given = roots, cotangents, inputs
            engine = functools.partial(run, *args, **kwargs)
            return super().whole_call(lambda *_: engine(), _gradients, "grad", Kind.WRAPPER, given, {})
        with self.paused():
            return run(*args, **kwargs)


def on_transform(run: Any, *args: Any, **kwargs: Any) -> Any:
    """Has the tape that listens note a call of `vmap` or `grad` as one entry."""
    __tracebackhide__ = True
    if (tape := hooks.thread.tape) is None or not torch.is_grad_enabled():
        return run(*args, **kwargs)
    return tape.whole_call(run, run, _TRANSFORM, Kind.COMPILED, args, kwargs, run)


def on_host(tensor: Tensor) -> Tensor:
    """Returns a copy that takes none of a GPU's memory, unless it is a DTensor or the like."""
    with not_intercepting():  # a selective checkpoint counts the operators that it sees
        return tensor.detach().to("cpu", copy=True) if graph.is_plain(tensor) else tensor.detach().clone()


def _is_only_data(value: Any) -> bool:
    parts = value.values() if type(value) is dict else value if isinstance(value, tuple | list) else None
    return isinstance(value, _PLAIN) if parts is None else all(map(_is_only_data, parts))

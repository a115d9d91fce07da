"""The tape of a training step. Whatever is detached or made without gradients enters it as a constant."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from gradcheck_cli.ops.reach import Reach
from gradcheck_cli.scan.live.context import ScanContext
from gradcheck_cli.scan.live.samples import OpState
from gradcheck_cli.scan.step.input_gradients import InputGradients
from gradcheck_cli.scan.step.regions import CompiledRegion, UntilBackward
from gradcheck_cli.tape import hooks
from gradcheck_cli.tape.entries import DETACHING, Call, Kind, Value, tensors_in
from gradcheck_cli.tape.reached import hidden_leaves
from gradcheck_cli.tape.recording import Differentiated, Tape, Traits
from gradcheck_cli.torch_internals import calls, distributed, graph, not_intercepting

_MOST_CALLS_WITHOUT_GRADIENT = 20_000  # in a row. A solver takes fewer, and an evaluation may never end.
_LARGEST_FROZEN_COPY = 2**20  # bytes
_LEAVING_TORCH = ("item", "numpy", "tolist", "__float__", "__array__")
_TRANSFORM = "a torch.func transform"
_PLAIN = (Tensor, bool, int, float, str, type(None), torch.dtype, torch.device)


@dataclass(frozen=True)
class Surroundings:
    """What a call that is not plain reads beside its arguments."""

    holders: list[Any]
    reach: Reach
    saved: OpState | None  # for its first call in a step. The others follow on from that.


def _unchanged(*args: Any) -> list[Tensor]:
    return tensors_in(args)


def gradients_with_graph(outputs: Any, cotangents: Any, inputs: Any) -> Any:
    """Replays an `autograd.grad` whose result is differentiated again, as in a gradient penalty."""
    return torch.autograd.grad(outputs, inputs, cotangents, create_graph=True, allow_unused=True)


def is_checkpoint(call: Call) -> bool:
    return bool(call.op and graph.is_checkpoint(call.op.function))


class StepTape(Tape):
    """Keeps its copies on the host, and none of a result. The step's recorder takes the backward passes."""

    share_of_memory = 1 / 4

    def __init__(self, scan: ScanContext, is_trained: Callable[[Tensor], bool], *, opens: bool = False):
        """With `opens` it records a replay, and looks into checkpoints."""
        super().__init__()
        self._scan, self._is_trained, self._opens = scan, is_trained, opens
        self._undo: graph.Undo | None = None
        self.is_idle = False
        self.origin: object = None  # of the calls, in place of the stack's
        self.hooks_on_leaves: dict[int, object] = {}  # where each was registered, by the leaf's id
        self.cut_reads: dict[int, object] = {}  # leaves that a Function read, whose result has no gradient
        self.region: CompiledRegion | None = None
        self.input_gradients = InputGradients()
        self._cutting: object = None  # the origin of such a Function, while it runs

    def clear(self) -> None:
        super().clear()
        self.hooks: dict[Value, object] = {}  # where each was registered
        self.exits: dict[Value, object] = {}  # where values left torch
        self._surroundings: dict[object, Surroundings] = {}
        self._without_gradient = 0
        self._is_carrying = False  # whether the call that is being recorded passes a gradient on

    def end_step(self) -> None:
        self._surroundings = {}
        self._recheck(*(value.leaf for value in self._leaves.values()))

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

    @property
    def _is_off(self) -> bool:
        is_busy = self._scan.is_busy and not self._opens
        return self.is_idle or is_busy or torch.is_inference_mode_enabled()

    def on_grad_read(self, gradient: Tensor) -> None:
        if not self._is_off:
            self.input_gradients.on_read(gradient)

    def on_sensitive(self, doing: str) -> None:
        """Its copies are on the host, and it does not listen while a CUDA graph is captured."""

    def _here(self) -> object:
        return self.origin or self._scan.sites.here()

    # Values

    def _value(self, tensor: Tensor) -> Value:
        if self._is_carrying and tensor.is_leaf:  # as any tensor is that requires no grad
            source, made = self._source(tensor), self._live.get(id(tensor))
            source.frozen_from = made[1] if made else None
            return source
        base = calls.base_of(tensor) if tensor.grad_fn and id(tensor) not in self._live else None
        # A view of a constant, which has since been filled with results.
        return self._target(tensor) if base is not None and id(base) in self._live else super()._value(tensor)

    def _target(self, tensor: Tensor) -> Value:
        if self._is_carrying and not tensor.requires_grad:
            self._live.pop(id(tensor), None)
        return super()._target(tensor)

    def _copy_of_source(self, tensor: Tensor) -> Tensor:
        size = tensor.numel() * tensor.element_size()
        is_frozen = isinstance(tensor, torch.nn.Parameter) and not (
            tensor.requires_grad or self._is_trained(tensor)
        )
        if is_frozen and size > _LARGEST_FROZEN_COPY and not distributed.has_fsdp():  # which would free it
            return tensor.detach()
        self._copies.reserve(size, torch.device("cpu"))
        return on_host(tensor)

    # Calls

    def _records(self, name: str, kind: Kind, given: list[Tensor]) -> bool:
        if self._is_off or not super()._records(name, kind, given):
            return False
        if self._cutting:
            self.cut_reads |= {id(t): self._cutting for t in given if t.requires_grad and t.is_leaf}
        needs_grad = kind is Kind.COMPILED or any(tensor.requires_grad for tensor in given)
        self._is_carrying = needs_grad and torch.is_grad_enabled() and name not in DETACHING
        self._without_gradient = 0 if self._is_carrying else self._without_gradient + 1
        is_setup = not self.calls and not torch.is_grad_enabled()
        return not is_setup and self._without_gradient <= _MOST_CALLS_WITHOUT_GRADIENT

    def torch_call(self, function: Any, traits: Traits, args: Any, kwargs: Any) -> Any:
        __tracebackhide__ = True
        name, is_collective = traits.name, distributed.is_collective(function)
        # Any other collective fills other tensors, which are constants.
        if self._is_off or (is_collective and name not in distributed.IN_PLACE_COLLECTIVES):
            return function(*args, **kwargs)
        if name.startswith("register_") or name in _LEAVING_TORCH:
            self._note_use(name, args[0])
            return function(*args, **kwargs)
        traits = traits._replace(writes=True) if is_collective else traits
        result = super().torch_call(function, traits, args, kwargs)
        if self.input_gradients.are_read:
            given = tensors_in((args, kwargs))
            self.input_gradients.follow(name, given, given[:1] if traits.writes else tensors_in(result))
        return result

    def _note_use(self, name: str, tensor: Tensor) -> None:
        """Notes where a tensor gets a hook, or is turned into Python numbers."""
        if value := self.known_value(tensor):
            (self.exits if name in _LEAVING_TORCH else self.hooks)[value] = self._here()
        elif name not in _LEAVING_TORCH:
            self.hooks_on_leaves[id(tensor)] = self._here()

    def whole_call(self, run: Any, call: Call, args: Any, kwargs: Any) -> Any:
        __tracebackhide__ = True
        if self._opens and is_checkpoint(call):
            return args[0](*args[2:])
        given, function = tensors_in((args, kwargs)), call.op and call.op.function
        outer = self.region, self._cutting
        try:
            if function and graph.only_marks_the_graph(function):
                call = Call(_unchanged, call.name, Kind.PLAIN)
            elif function and torch.is_grad_enabled() and not any(tensor.requires_grad for tensor in given):
                self._cutting = self._cutting or self._here()
                return run(*args, **kwargs)
            elif call.kind is Kind.COMPILED:
                self.region = CompiledRegion(call, given)
            result = super().whole_call(run, call, args, kwargs)
        finally:
            self.region, self._cutting = outer
        if self.input_gradients.are_read:
            self.input_gradients.follow(call.name, given, tensors_in(result))
        return result

    def _begin(self, call: Call, args: Any, kwargs: Any) -> None:
        super()._begin(call, args, kwargs)
        call.origin = self._here()
        if call.kind is not Kind.PLAIN:
            call.state = self._surroundings_of(call, [*args, *kwargs.values()])

    def _surroundings_of(self, call: Call, arguments: list[Any]) -> Surroundings:
        code = (call.op and call.op.function) or call.uncompiled or call.function
        holders = [code, *(each for each in arguments if not _is_only_data(each))]
        if call.kind is Kind.COMPILED and (module := self._scan.sites.here().module):
            holders += [each for each in [module()] if isinstance(each, torch.jit.ScriptModule)]
        key = tuple((id(getattr(h, "__self__", h)), id(getattr(h, "__func__", None))) for h in holders)
        if known := self._surroundings.get(key):
            return replace(known, saved=None)
        reach = Reach(*holders)
        self._surroundings[key] = Surroundings(holders, reach, OpState(reach))
        return self._surroundings[key]

    def _hidden_leaves(self, call: Call, given: list[Tensor], results: list[Tensor]) -> list[Tensor]:
        if call.name == _TRANSFORM and self.region and not call.autocast:  # which reuses earlier casts
            nodes = graph.nodes_between(results, given)
            if any(graph.position_of(node) < self.region.start for node in nodes if not graph.is_leaf(node)):
                # It reads an activation that is no argument. A hidden input that is no leaf marks that.
                return [result for result in results if result.grad_fn][:1]
        if call.kind is Kind.COMPILED:
            return hidden_leaves(call, given, results)
        reached = call.state.reach.tensors.values() if call.state else ()
        return [tensor for tensor in reached if tensor.requires_grad and tensor.is_leaf]

    def _keep_results(self, call: Call, given: list[Tensor], results: list[Tensor]) -> None:
        if call.name == graph.MODULE_HOOK:
            self.hooks |= dict.fromkeys(call.outputs, call.origin)
        if call.function is _unchanged:  # so that a later write is seen to reach the input as well
            for value, result, same, tensor in zip(call.outputs, results, call.inputs, given, strict=False):
                if value is not same and graph.shares_memory(result, tensor):
                    value.base = same.owner

    # Backward passes

    def roots_of(self, roots: Sequence[Tensor]) -> list[Value]:
        """Returns the values on which backward is being called, which may be inside a compiled function."""
        region, self._is_carrying = self.region, False
        if not (region and region.call.state):
            return list(map(self._value, roots))
        function = UntilBackward(region.call.uncompiled or region.call.function, region.backwards)
        call = replace(region.call, function=function, uncompiled=function, outputs=[], written=[])
        call.hidden = list(map(self._source, hidden_leaves(call, region.given, roots)))
        self._end(call, region.given, list(roots))
        region.backwards += 1
        return call.outputs

    def add_function(self, function: Any, args: Any, kwargs: Any, result: Tensor, states: Any) -> Value:
        """Notes a call that was made out of sight, from these generators' states, and gave `result`."""
        call = Call(function, "the function", Kind.COMPILED, uncompiled=function, generators=states)
        self._is_carrying = True
        self._begin(call, args, kwargs)
        value = Value(result, call)
        call.outputs, call.has_grad, value.requires_grad = [value], True, True
        self._append(call)
        return value

    def backward(self, engine: Any, tensors: Differentiated, *, adds: bool, creates_graph: bool) -> Any:
        __tracebackhide__ = True
        if adds or not creates_graph:
            return engine()
        return self.whole_call(
            lambda *_: engine(), Call(gradients_with_graph, "grad", Kind.WRAPPER), tensors, {}
        )


def on_transform(run: Any, *args: Any, **kwargs: Any) -> Any:
    """Has the tape that listens note a call of `vmap` or `grad` as one entry."""
    __tracebackhide__ = True
    if (tape := hooks.thread.tape) is None or not torch.is_grad_enabled():
        return run(*args, **kwargs)
    return tape.whole_call(run, Call(run, _TRANSFORM, Kind.COMPILED), args, kwargs)


def on_host(tensor: Tensor) -> Tensor:
    """Returns a copy that takes none of a GPU's memory, unless it is a DTensor or the like."""
    with not_intercepting():  # a selective checkpoint counts the operators that it sees
        return tensor.detach().to("cpu", copy=True) if graph.is_plain(tensor) else tensor.detach().clone()


def _is_only_data(value: Any) -> bool:
    parts = value.values() if type(value) is dict else value if isinstance(value, tuple | list) else None
    return isinstance(value, _PLAIN) if parts is None else all(map(_is_only_data, parts))

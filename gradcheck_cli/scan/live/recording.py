"""Records the calls of custom ops: a few of them whole, and of the rest only what the model asks."""

from __future__ import annotations

import functools
import inspect
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from gradcheck_cli.capture.live.describing import shown
from gradcheck_cli.capture.live.torch_settings import TorchSettings
from gradcheck_cli.ops.flatten import tensors_of
from gradcheck_cli.ops.generators import save_generators
from gradcheck_cli.ops.reach import Reach
from gradcheck_cli.ops.signatures import positional_names
from gradcheck_cli.scan.journal import SeenOp
from gradcheck_cli.scan.live.context import ScanContext
from gradcheck_cli.scan.live.non_finite import extent
from gradcheck_cli.scan.live.overwrites import Overwrites
from gradcheck_cli.scan.live.samples import OpState, Overwritten, Sample, SampledCall, SampledOp, SampledPass
from gradcheck_cli.scan.live.values import HostCopy, checksum, is_finite, keep
from gradcheck_cli.system.frames import user_frame
from gradcheck_cli.tape.entries import mapped, tensors_in
from gradcheck_cli.torch_internals import graph
from gradcheck_cli.torch_internals.distributed import communications

_CALL = "gradcheck_doctor"  # its key in a node's metadata
_MOST_SIGNATURES = 32  # of one op. Batches of ever new lengths must not make every step a slow one.
_MOST_CALLS = 64  # of one op that are recorded in the first step
_MOST_LATER_CALLS = 8
_MOST_PASSES = 2
# Of host memory. Past the first, a step records each signature once; past the second, each op.
_BYTES_FOR_A_STEP, _BYTES_IN_ALL = 2**27, 2**31
_PLAIN = (bool, int, float, str, type(None), torch.dtype)


@dataclass(frozen=True)
class OpTarget:
    """Something whose call may make a custom node."""

    key: str
    name: str
    call: Callable[..., Any]
    named: Any  # what has its arguments' names
    backward: Any = None
    is_function: bool = False

    @classmethod
    def of_function(cls, function: type[Function]) -> OpTarget:
        key, call = f"{function.__module__}.{function.__qualname__}", graph.apply_function
        apply = vars(Function)["apply"].__get__(None, function)
        backward = function.vjp if function.backward is Function.backward else function.backward
        return cls(key, function.__name__, functools.partial(call, function), apply, backward, True)

    @classmethod
    def of_operator(cls, operator: Any) -> OpTarget:
        name = graph.operator_name(operator)
        return cls(name, name, operator, operator, graph.registered_backward(operator))


def call_of(node: Any) -> SampledCall | None:
    return None if graph.is_built_in(node) else node.metadata.get(_CALL)


def _is_custom(node: Any) -> bool:
    function = graph.function_of(node)
    return graph.is_cpp_node(node) or (function is not None and graph.operator_of(function) is not None)


def _signature(value: Any) -> Any:
    if isinstance(value, Tensor):
        return tuple(value.shape), value.stride(), value.dtype, value.requires_grad
    if isinstance(value, list | tuple):
        return tuple(map(_signature, value))
    return value if type(value) in _PLAIN else type(value).__name__


def _line_of(function: Any) -> str | None:
    code = getattr(inspect.unwrap(function), "__code__", None) if function else None
    return user_frame([(code.co_filename, code.co_firstlineno)]) if code else None


class OpRecorder:
    def __init__(self, scan: ScanContext, overwrites: Overwrites, on_first: Callable[[Sample], None]) -> None:
        """`on_first` gets each signature's first call before it is made, since it may kill the process."""
        self.ops: dict[str, SampledOp] = {}
        self._scan, self._overwrites, self._on_first = scan, overwrites, on_first
        self._passed_over: set[str] = set()  # operators and C++ functions that made no custom node
        self._taken: Counter[object] = Counter()  # in this step, by op and by signature
        self._bytes_in_step = self._bytes = 0
        self._open: list[object] = []  # the calls that are running

    @property
    def is_in_call(self) -> bool:
        return bool(self._open)

    def end_step(self) -> None:
        self._taken.clear()
        self._bytes_in_step = 0

    def seen(self, key: str, name: str, origin: object, backward: Any = None) -> SeenOp:
        ops = self._scan.journal.ops
        if key not in ops:
            ops[key] = SeenOp(name, self._scan.site(origin), _line_of(backward))
        return ops[key]

    # The forward

    def call(
        self, run: Callable[..., Any], target: OpTarget, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Makes the script's call, and returns its result."""
        __tracebackhide__ = True
        values = (*args, *kwargs.values())
        tensors = tensors_in(values)
        if self._open and self._open[-1] is target.call:  # a mode has handed the same call on
            return run(*args, **kwargs)
        if not torch.is_grad_enabled() or target.key in self._passed_over:
            if target.key in self.ops:
                self._scan.journal.ops[target.key].calls += 1
            return run(*args, **kwargs)
        call, before = None, []
        if any(tensor.requires_grad for tensor in tensors):
            with self._scan.working("record of a call"):
                call = self._begin(target, values, tuple(kwargs), tensors)
                if call and call.sample:
                    before = [(graph.version_of(tensor), checksum(tensor)) for tensor in tensors]
        self._open.append(target.call)
        talked = communications()
        try:
            result = run(*args, **kwargs)
        finally:
            self._open.pop()
        if call:
            with self._scan.working("record of a call"):
                self._note_talk(call, talked)
                self._end(call, target, values, result, before)
        return result

    def _begin(
        self, target: OpTarget, values: tuple[Any, ...], keywords: tuple[str, ...], tensors: list[Tensor]
    ) -> SampledCall | None:
        is_plain = all(map(graph.is_plain, tensors))
        if not is_plain and any(map(graph.is_traced, tensors)):
            return None
        origin = self._scan.sites.here()
        seen = self.seen(target.key, target.name, origin, target.backward)
        seen.calls += 1
        op = self.ops.setdefault(target.key, SampledOp(target.key, target.name, not target.is_function))
        call = SampledCall(op, origin, number=seen.calls)
        if not is_plain or seen.communicates:
            if not op.samples:
                seen.obstacle = "its tensors are sparse, of a subclass, or inside a torch.func transform"
            return call
        signature = _signature(values), keywords, torch.is_autocast_enabled(tensors[0].device.type)
        is_new = signature not in op.signatures and len(op.signatures) < _MOST_SIGNATURES
        if (is_new or self._scan.is_sampled) and self._has_room(op, signature, tensors):
            op.signatures.add(signature)
            call.sample = self._sample(op, target, values, keywords, signature, origin)
            if call.sample and is_new:
                self._on_first(call.sample)
        return call

    def _note_talk(self, call: SampledCall, talked: int) -> None:
        if communications() != talked:
            self._scan.journal.ops[call.op.key].communicates = True

    def _has_room(self, op: SampledOp, signature: object, tensors: list[Tensor]) -> bool:
        most = _MOST_CALLS if self._scan.step == 1 else _MOST_LATER_CALLS
        if signature in op.signatures and self._taken[op] >= most:
            return False
        if self._bytes_in_step > _BYTES_FOR_A_STEP and self._taken[op, signature]:
            return False
        is_needed = not op.samples or (self._scan.step == self._scan.last_step and not self._taken[op])
        if self._bytes > _BYTES_IN_ALL and not is_needed:
            return False
        self._taken.update([op, (op, signature)])
        # With its outputs, cotangents and gradients.
        size = 3 * sum(tensor.nbytes for tensor in tensors)
        self._bytes, self._bytes_in_step = self._bytes + size, self._bytes_in_step + size
        return True

    def _sample(
        self,
        op: SampledOp,
        target: OpTarget,
        values: tuple[Any, ...],
        keywords: tuple[str, ...],
        signature: tuple[Any, ...],
        origin: object,
    ) -> Sample:
        seen = self._scan.journal.ops[op.key]
        reach = Reach(target.call, target.backward, mapped(values, Tensor, lambda tensor: None))
        seen.obstacle = None
        op.reaches_parameters |= any(tensor.requires_grad for tensor in reach.tensors.values())
        if reach.parameter_names:  # the replay will tell whether it does
            seen.runs_modules |= bool(Reach(mapped(values, Tensor, lambda tensor: None)).parameter_names)
        kept = {
            id(t): t if id(t) in reach.tensors and t.is_leaf else HostCopy.of(t) for t in tensors_in(values)
        }
        sample = Sample(
            op,
            target.call,
            [*positional_names(target.named, len(values) - len(keywords)), *keywords],
            mapped(values, Tensor, lambda tensor: kept[id(tensor)]),
            keywords,
            signature,
            self._scan.site(origin),
            TorchSettings.now(),
            save_generators(),
            OpState(reach),
        )
        op.samples.append(sample)
        return sample

    def _end(
        self,
        call: SampledCall,
        target: OpTarget,
        values: tuple[Any, ...],
        result: Any,
        before: list[tuple[int, int]],
    ) -> None:
        outputs = tensors_of(result)
        nodes: list[Any] = [output.grad_fn for output in outputs if output.grad_fn is not None]
        if target.is_function:
            node = next((node for node in nodes if graph.function_of(node)), None)
        else:
            # A call inside this one may have claimed some.
            made = graph.nodes_between(outputs, tensors_in(values))
            inside = [node for node in made if _is_custom(node) and call_of(node) is None]
            if not inside:
                return self._pass_over(call)
            for each in inside:
                each.metadata[_CALL] = call
            node = inside[0] if len(inside) == 1 and inside[0] in nodes else None
        if node is not None:
            call.slots = {out.output_nr: index for index, out in enumerate(outputs) if out.grad_fn is node}
            node.metadata[_CALL] = call
        if node is None or self._scan.is_replaying:  # its cotangents cannot be seen
            call.op.used_outputs.update(index for index, output in enumerate(outputs) if output.requires_grad)
            call.op.strided_cotangents = True
        if not all(map(is_finite, outputs)):
            names = positional_names(target.named, len(values))
            given = [
                (name, value) for name, value in zip(names, values, strict=True) if graph.is_plain(value)
            ]
            call.non_finite = [f"{name} {extent(value)}" for name, value in given] or ["nothing"]
        self._overwrites.wrote(call, outputs)
        call.moment = self._overwrites.now()
        if sample := call.sample:
            sample.outputs = keep(outputs)
            self._find_writes(call, sample, values, before)
            call.saved = [(t.detach(), checksum(t)) for t in _saved_on(node) if graph.is_plain(t)]
        return None

    def _pass_over(self, call: SampledCall) -> None:
        """Forgets a call that made no custom node. Autograd derives the gradient of such code itself."""
        if call.sample:
            call.op.samples.remove(call.sample)
        if not call.op.samples and not call.op.used_outputs:
            del self.ops[call.op.key], self._scan.journal.ops[call.op.key]
            self._passed_over.add(call.op.key)

    def _find_writes(
        self, call: SampledCall, sample: Sample, values: tuple[Any, ...], before: list[tuple[int, int]]
    ) -> None:
        for tensor, (version, summed) in zip(tensors_in(values), before, strict=True):
            index = next((index for index, value in enumerate(values) if value is tensor), None)
            node = tensor.grad_fn
            # An input that is marked dirty takes the op's node, or for a view one that wraps it.
            is_dirty = (
                node is not None
                and graph.version_of(tensor) != version
                and (call_of(node) is call or not call.slots)
            )
            if is_dirty and index is not None:
                sample.dirty |= {index}
            elif not graph.is_plain(tensor):
                self._scan.journal.ops[call.op.key].frees_input = True
            elif checksum(tensor) != summed:
                name = "list" if index is None else sample.names[index]
                self._overwrites.overwrote_input(call, tensor, name)
                self._note_in_place(call, f"forward overwrites {name}")

    def _note_in_place(self, call: SampledCall, what: str) -> None:
        self._scan.journal.ops[call.op.key].works_in_place = True
        self._scan.journal.note(f"In place: the {what}.", call.op.key)

    # The backward

    def before_backward(self, call: SampledCall, cotangents: Sequence[Tensor | None]) -> SampledPass | None:
        op, sample, call.talked = call.op, call.sample, communications()
        given = {call.slots[at]: u for at, u in enumerate(cotangents) if u is not None and at in call.slots}
        op.used_outputs.update(given)
        op.strided_cotangents |= any(graph.is_plain(u) and not u.is_contiguous() for u in given.values())
        op.second_order |= torch.is_grad_enabled()
        if not sample or not given or len(sample.passes) >= _MOST_PASSES:
            return None
        if not all(map(graph.is_plain, given.values())):
            return None
        made = SampledPass(
            {index: HostCopy.of(u) for index, u in given.items()}, TorchSettings.now(), save_generators()
        )
        made.calls_between = self._scan.journal.ops[op.key].calls - call.number
        for index, (tensor, summed) in enumerate(call.saved):
            if graph.is_plain(tensor) and (now := checksum(tensor)) != summed:
                made.damage = Overwritten(shown(tensor), self._overwrites.writer_of(tensor, call.moment))
                call.saved[index] = tensor, now
        return made

    def after_backward(
        self,
        call: SampledCall,
        made: SampledPass | None,
        gradients: Sequence[Tensor | None],
        cotangents: Sequence[Tensor | None],
    ) -> None:
        self._note_talk(call, call.talked)
        if not made or not call.sample:
            return
        call.saved = [entry for entry in call.saved if graph.is_plain(entry[0])]
        call.sample.passes.append(replace(made, gradients=keep(gradients)))
        if changed := [tensor for tensor, summed in call.saved if checksum(tensor) != summed]:
            self._overwrites.wrote(call, changed)
            self._note_in_place(call, "backward overwrites a tensor that the forward saved")
        call.saved = []
        for slot, index in call.slots.items():
            given, kept = cotangents[slot], made.cotangents.get(index)
            if given is not None and kept and checksum(given) != checksum(kept.fresh()):
                self._note_in_place(call, "backward overwrites grad_output")


def _saved_on(node: Any) -> list[Tensor]:
    """Returns what a Function keeps for its backward, but for tensors that only someone's hooks can give."""
    if graph.function_of(node) is None:
        return []
    is_readable = all(hook is None for hook in graph.unpack_hooks_of(node))
    return tensors_in([node.saved_tensors if is_readable else (), vars(node)])

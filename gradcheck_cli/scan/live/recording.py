"""Records the calls of custom ops: a few of them whole, and of the rest only what the model asks."""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gradcheck_cli.capture.live.describing import shown
from gradcheck_cli.ops.flatten import tensors_of
from gradcheck_cli.ops.reach import Reach
from gradcheck_cli.ops.signatures import positional_names
from gradcheck_cli.scan.journal import SeenOp
from gradcheck_cli.scan.live.context import ScanContext
from gradcheck_cli.scan.live.nan_sources import extent
from gradcheck_cli.scan.live.nodes import readable_saved
from gradcheck_cli.scan.live.overwrites import Overwrites
from gradcheck_cli.scan.live.samples import (
    CALL,
    OpState,
    Sample,
    SampledCall,
    SampledOp,
    SampledPass,
    call_of,
)
from gradcheck_cli.scan.live.values import Checksummed, HostCopy, checksum, host_copies, is_finite
from gradcheck_cli.system.frames import user_frame
from gradcheck_cli.tape.entries import mapped, tensors_in
from gradcheck_cli.torch_internals import graph
from gradcheck_cli.torch_internals.custom_ops import CustomOp
from gradcheck_cli.torch_internals.distributed import communications

_MOST_SIGNATURES = 32  # of one op. Batches of ever new lengths must not make every step a slow one.
_MOST_CALLS = 64  # of one op that are recorded in the first step
_MOST_LATER_CALLS = 8
_MOST_PASSES = 2
# Of host memory. Past the first, a step records each signature once; past the second, each op.
_BYTES_FOR_A_STEP, _BYTES_IN_ALL = 2**27, 2**31
_PLAIN = (bool, int, float, str, type(None), torch.dtype)


class OpRecorder:
    def __init__(self, scan: ScanContext, overwrites: Overwrites, on_first: Callable[[Sample], None]) -> None:
        """`on_first` gets each signature's first call before it is made, since it may kill the process."""
        self.ops: dict[str, SampledOp] = {}
        self.running: list[object] = []  # the calls that have begun and not returned
        self._scan, self._overwrites, self._on_first = scan, overwrites, on_first
        self._passed_over: set[str] = set()  # operators and C++ functions that made no custom node
        self._taken: Counter[object] = Counter()  # in this step, by op and by signature
        self._bytes_in_step = self._bytes = 0

    def end_step(self) -> None:
        self._taken.clear()
        self._bytes_in_step = 0

    def list_unrecorded(self, node: Any) -> None:
        """Puts the op of a custom node in the journal, although its call did not come through Python."""
        function, ops = graph.function_of(node), self._scan.journal.ops
        own_name = function.__name__ if function and not graph.is_torchs_own(function) else None
        name = _native_op_of(node) or own_name
        if name and all(seen.name != name for seen in ops.values()):
            why = "it is called from C++, TorchScript or a transform, which hides its arguments"
            ops[name] = SeenOp(name, self._scan.site_of(node), obstacle=why)

    # The forward

    def call(self, run: Any, target: CustomOp, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Makes the script's call, and returns its result."""
        __tracebackhide__ = True
        if self.running and self.running[-1] is target.call:  # a mode has handed the same call on
            return run(*args, **kwargs)
        if not torch.is_grad_enabled() or target.key in self._passed_over:
            if op := self.ops.get(target.key):
                op.seen.calls += 1
            return run(*args, **kwargs)
        values = (*args, *kwargs.values())
        tensors, call, inputs = tensors_in(values), None, []
        if any(tensor.requires_grad for tensor in tensors):
            with self._scan.working("record of a call"):
                call = self._begin(target, values, tuple(kwargs))
                inputs = [(t, graph.version_of(t), checksum(t)) for t in tensors if call and call.sample]
        self.running.append(target.call)
        talked = communications()
        try:
            result = run(*args, **kwargs)
        finally:
            self.running.pop()
        if call:
            with self._scan.working("record of a call"):
                call.op.seen.communicates |= communications() != talked
                self._end(call, target, values, tensors_of(result), inputs)
        return result

    def _begin(
        self, target: CustomOp, values: tuple[Any, ...], keywords: tuple[str, ...]
    ) -> SampledCall | None:
        """Counts a call that is about to be made, and takes a sample of it if one is due."""
        scan, tensors = self._scan, tensors_in(values)
        is_plain = all(map(graph.is_plain, tensors))
        if not is_plain and any(map(graph.is_traced, tensors)):
            return None
        origin = scan.sites.here()
        if (op := self.ops.get(target.key)) is None:
            seen = scan.journal.ops[target.key] = SeenOp(target.name, scan.site(origin), _line_of(target))
            op = self.ops[target.key] = SampledOp(target.key, seen)
        op.seen.calls += 1
        call = SampledCall(op, origin, op.seen.calls)
        if not is_plain or op.seen.communicates:
            return call
        signature = _signature(values), keywords, torch.is_autocast_enabled(tensors[0].device.type)
        is_new = signature not in op.signatures and len(op.signatures) < _MOST_SIGNATURES
        if (is_new or scan.is_sampled) and self._takes_room(op, signature, tensors):
            names = [*positional_names(target.declared, len(values) - len(keywords)), *keywords]
            arguments, state = _kept_arguments(op, target, values)
            call.sample = Sample(op, target, names, arguments, keywords, signature, scan.site(origin), state)
            op.signatures.add(signature)
            op.samples.append(call.sample)
            if is_new:
                self._on_first(call.sample)
        return call

    def _takes_room(self, op: SampledOp, signature: object, tensors: list[Tensor]) -> bool:
        """Books the memory for a sample, and returns whether the bounds allow that."""
        most = _MOST_CALLS if self._scan.step == 1 else _MOST_LATER_CALLS
        if signature in op.signatures and self._taken[op] >= most:
            return False
        if self._bytes_in_step > _BYTES_FOR_A_STEP and self._taken[op, signature]:
            return False
        is_needed = not op.samples or (self._scan.step == self._scan.last_step and not self._taken[op])
        if self._bytes > _BYTES_IN_ALL and not is_needed:
            return False
        self._taken.update([op, (op, signature)])
        size = 3 * sum(tensor.nbytes for tensor in tensors)  # with its outputs, cotangents and gradients
        self._bytes, self._bytes_in_step = self._bytes + size, self._bytes_in_step + size
        return True

    def _end(
        self,
        call: SampledCall,
        target: CustomOp,
        values: tuple[Any, ...],
        outputs: Sequence[Tensor],
        inputs: list[tuple[Tensor, int, int]],
    ) -> None:
        """Puts the call on its nodes. A sample's `inputs` come with their old versions and checksums."""
        direct = [output.grad_fn for output in outputs]
        if target.function:
            nodes: list[Any] = [node for node in direct if graph.function_of(node)][:1]
        else:  # a call inside this one may have claimed some
            made = graph.nodes_between(outputs, tensors_in(values))
            if not (nodes := [node for node in made if _native_op_of(node) and call_of(node) is None]):
                return self._pass_over(call)
        for each in nodes:
            each.metadata[CALL] = call
        node = nodes[0] if len(nodes) == 1 and nodes[0] in direct else None
        call.slots = {y.output_nr: at for at, y in enumerate(outputs) if node and y.grad_fn is node}
        if node is None or self._scan.is_replaying:  # its cotangents cannot be seen
            call.op.used_outputs.update(at for at, output in enumerate(outputs) if output.requires_grad)
            call.op.strided_cotangents = True
        if not all(map(is_finite, outputs)):
            named = zip(positional_names(target.declared, len(values)), values, strict=True)
            call.non_finite = [f"{name} {extent(x)}" for name, x in named if graph.is_plain(x)] or ["nothing"]
        self._overwrites.wrote(call, outputs)
        if call.sample:
            call.sample.outputs = host_copies(outputs)
            for tensor, version, summed in inputs:
                self._note_write(call, call.sample, values, tensor, version, summed)
            # What a Function keeps for its backward, in either way.
            saved = tensors_in([readable_saved(node), vars(node)]) if graph.function_of(node) else []
            call.saved = [Checksummed(tensor) for tensor in saved if graph.is_plain(tensor)]
        return None

    def _pass_over(self, call: SampledCall) -> None:
        """Forgets a call that made no custom node. Autograd derives the gradient of such code itself."""
        if call.sample:
            call.op.samples.remove(call.sample)
        if not call.op.samples and not call.op.used_outputs:
            del self.ops[call.op.key], self._scan.journal.ops[call.op.key]
            self._passed_over.add(call.op.key)

    def _note_write(
        self,
        call: SampledCall,
        sample: Sample,
        values: tuple[Any, ...],
        tensor: Tensor,
        version: int,
        summed: int,
    ) -> None:
        """Notes what the forward has done to this input: marked it dirty, freed it or overwritten it."""
        index = next((index for index, value in enumerate(values) if value is tensor), None)
        # An input that is marked dirty takes the op's node, or for a view one that wraps it.
        has_ops_node = tensor.grad_fn and (call_of(tensor.grad_fn) is call or not call.slots)
        if has_ops_node and graph.version_of(tensor) != version and index is not None:
            sample.dirty |= {index}
        elif not graph.is_plain(tensor):
            call.op.seen.frees_input = True
        elif checksum(tensor) != summed:
            name = "list" if index is None else sample.names[index]
            self._overwrites.overwrote_input(call, tensor, name)
            call.op.seen.note_in_place(f"forward overwrites {name}")

    # The backward

    def before_backward(self, call: SampledCall, cotangents: Sequence[Any]) -> None:
        op, call.talked, call.running = call.op, communications(), None
        given = {
            output: cotangents[slot] for slot, output in call.slots.items() if cotangents[slot] is not None
        }
        op.used_outputs.update(given)
        op.strided_cotangents |= any(graph.is_plain(u) and not u.is_contiguous() for u in given.values())
        op.second_order |= torch.is_grad_enabled()
        is_wanted = call.sample and len(call.sample.passes) < _MOST_PASSES
        if not (is_wanted and given and all(map(graph.is_plain, given.values()))):
            return
        copies = {output: HostCopy.of(u) for output, u in given.items()}
        call.running = made = SampledPass(copies, op.seen.calls - call.number)
        for saved in call.saved:
            if saved.has_changed():
                made.overwritten, made.writer = shown(saved.tensor), self._overwrites.writer_of(saved)

    def after_backward(self, call: SampledCall, gradients: Sequence[Any], cotangents: Sequence[Any]) -> None:
        seen, made = call.op.seen, call.running
        seen.communicates |= communications() != call.talked
        if not made or not call.sample:
            return
        made.gradients = host_copies(gradients)
        call.sample.passes.append(made)
        if changed := [saved.tensor for saved in call.saved if saved.has_changed()]:
            self._overwrites.wrote(call, changed)
            seen.note_in_place("backward overwrites a tensor that the forward saved")
        call.saved = []
        for slot, output in call.slots.items():
            if (kept := made.cotangents.get(output)) and checksum(cotangents[slot]) != checksum(kept.fresh()):
                seen.note_in_place("backward overwrites grad_output")


def _kept_arguments(op: SampledOp, target: CustomOp, values: tuple[Any, ...]) -> tuple[Any, OpState]:
    """Returns copies of the arguments, and of what the op reads beside them."""
    others = mapped(values, Tensor, lambda tensor: None)
    reach = Reach(target.call, target.backward, others)
    op.reaches_parameters |= any(tensor.requires_grad for tensor in reach.tensors.values())
    if reach.parameter_names:  # the replay will tell whether it does
        op.seen.runs_modules |= bool(Reach(others).parameter_names)
    kept = {id(t): t if id(t) in reach.tensors and t.is_leaf else HostCopy.of(t) for t in tensors_in(values)}
    return mapped(values, Tensor, lambda tensor: kept[id(tensor)]), OpState(reach)


def _native_op_of(node: Any) -> str | None:
    """Returns the name of the C++ Function or of the registered operator that made the node, if one did."""
    if graph.is_cpp_node(node):
        return str(node.name()).partition("CppNode<")[2].removesuffix(">")
    function = graph.function_of(node)
    return graph.operator_of(function) if function else None


def _signature(value: Any) -> Any:
    if isinstance(value, Tensor):
        return tuple(value.shape), value.stride(), value.dtype, value.requires_grad
    if isinstance(value, list | tuple):
        return tuple(map(_signature, value))
    return value if type(value) in _PLAIN else type(value).__name__


def _line_of(target: CustomOp) -> str | None:
    """Returns the "file:line" at which its backward is defined."""
    code = getattr(inspect.unwrap(target.backward), "__code__", None)
    return user_frame([(code.co_filename, code.co_firstlineno)]) if code else None

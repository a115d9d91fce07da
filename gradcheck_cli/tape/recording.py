"""Notes each torch call that involves a tensor which requires grad, or one that was computed from such.

A custom Function, a custom op or a compiled region is one call. The program's numbers stay as they are, and a
failure of the recording ends the recording alone.
"""

from __future__ import annotations

import functools
import operator
import random
import re
import sys
import traceback
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gradcheck_cli.isolation.messages import spoils_process
from gradcheck_cli.ops.generators import torch_states
from gradcheck_cli.system.frames import user_frame
from gradcheck_cli.tape import hooks
from gradcheck_cli.tape.copies import Copies, TapeFull
from gradcheck_cli.tape.entries import DETACHING, Backward, Call, Kind, Value, leaves_in, mapped, tensors_in
from gradcheck_cli.tape.reached import hidden_leaves, name_in_module
from gradcheck_cli.torch_internals import calls, graph, is_operator, not_intercepting

MOST_CALLS = 500_000  # each takes a kilobyte or two
# These take nothing of a tensor's numbers, or give no part of the forward.
_IGNORED = re.compile(
    r".*_like|new_.*|backward|grad|_grad|_base|requires_grad_?|retain_grad|shape|size|dim|ndim|"
    r"dtype|device|numel|stride|is_[a-z_]+|__len__|__hash__|__repr__|__format__|__deepcopy__|__reduce_ex__"
)
_IN_PLACE = re.compile(r"[a-z].*[^_]_|__setitem__|__i(add|sub|mul|truediv|div|pow|and|or|xor)__")
_RANDOM = re.compile(r"dropout|rrelu|gumbel|bernoulli|multinomial|normal|uniform|attention|lstm|gru|rnn_")
_COMPARISONS = ("allclose", "isclose", "equal")

Differentiated = tuple[Sequence[Tensor], Sequence[Tensor], Sequence[Tensor]]  # roots, cotangents and inputs


class Traits(NamedTuple):
    """What the name of one of torch's functions tells of it."""

    name: str
    is_ignored: bool
    writes: bool
    may_draw: bool


@functools.lru_cache(maxsize=4096)
def _traits(function: Any) -> Traits:
    name = getattr(function, "__name__", "")
    if name in ("__get__", "__set__"):
        attribute = getattr(function.__self__, "__name__", "")
        name = attribute if name == "__get__" or attribute != "data" else "set_"
    if is_operator(function):
        name = name.partition(".")[0]
    return Traits(
        name, *map(bool, (_IGNORED.fullmatch(name), _IN_PLACE.fullmatch(name), _RANDOM.search(name)))
    )


class _Mode(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        __tracebackhide__ = True
        tape, kwargs = hooks.thread.tape, kwargs or {}
        if tape is None:
            return func(*args, **kwargs)
        if (traits := _traits(func)).is_ignored:
            result = func(*args, **kwargs)
            if traits.name == "grad" and isinstance(result, Tensor):
                tape.on_grad_read(result)
            return result
        hooks.thread.tape = None  # what one of torch's functions calls is a part of it
        try:
            return tape.torch_call(func, traits, args, kwargs)
        finally:
            hooks.thread.tape = tape


class Tape:
    """Records a whole program, with its backward passes and the results of its custom calls."""

    share_of_memory = 1 / 8

    def __init__(self) -> None:
        self._mode = _Mode()
        self.clear()

    def clear(self) -> None:
        self.calls: list[Call] = []
        self.backwards: list[Backward] = []
        self.found_close: list[tuple[Sequence[Value], bool]] = []  # what allclose and its kin were given
        self.gave_up: str | None = None  # why the recording ended early
        self._copies = Copies(self.share_of_memory)
        # Each of these goes by a tensor's id.
        self._live: dict[int, tuple[object, Value]] = {}  # the results of calls, and written constants
        self._sources: dict[int, tuple[Callable[[], Tensor | None], Value]] = {}
        self._versions: dict[int, int | None] = {}  # at which a source was last equal to its copy
        self._leaves: dict[int, Value] = {}  # the latest sources that required grad

    def start(self) -> None:
        hooks.install()
        hooks.thread.tape = self
        calls.insert_mode(self._mode)

    def stop(self) -> None:
        hooks.thread.tape = None
        calls.remove_mode(self._mode)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Hides the mode too, which the compiler would otherwise trace."""
        listener, hooks.thread.tape = hooks.thread.tape, None
        depth = calls.remove_mode(self._mode)
        try:
            yield
        finally:
            hooks.thread.tape = listener
            if depth is not None:
                calls.insert_mode(self._mode, depth)

    def on_grad_read(self, gradient: Tensor) -> None:
        """Is told of each `.grad` that the program reads, which is no part of the recording."""

    def on_sensitive(self, doing: str) -> None:
        self._give_up(f"it {doing}, which a recording would disturb")

    def _give_up(self, why: str) -> None:
        why = self.gave_up or why
        self.clear()
        self.gave_up = why

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        """Surrounds our own work, whose failure must not reach the program."""
        try:
            yield
        except TapeFull as error:
            self._give_up(str(error))
        except Exception as error:
            if spoils_process(type(error).__name__, str(error)):
                raise  # a GPU reports a kernel's fault to whichever call comes next
            self._give_up(f"gradcheck-doctor itself failed to record it: {type(error).__name__}: {error}")

    # Values

    def known_value(self, tensor: Tensor) -> Value | None:
        """Returns the value that a recorded call made, if this is one."""
        entry = self._live.get(id(tensor))
        return entry[1] if entry and not (tensor.requires_grad and tensor.is_leaf) else None

    def _value(self, tensor: Tensor) -> Value:
        return self.known_value(tensor) or self._source(tensor)

    def _source(self, tensor: Tensor) -> Value:
        """Returns the value of a tensor from outside the tape. It gets a new one whenever it has changed."""
        key, version = id(tensor), _version(tensor)
        reference, value = self._sources.get(key, (lambda: None, None))
        is_same = value and reference() is tensor and value.requires_grad == tensor.requires_grad
        if value and is_same and version is not None and self._versions.get(key) == version:
            return value
        if not (value and is_same and _is_unchanged(value, tensor)):
            value = self._copied(tensor)
        if tensor.requires_grad:
            value.leaf, self._leaves[key] = tensor, value
            value.name = value.name or name_in_module(tensor)
        # A weak reference would keep torch from swapping a parameter's contents.
        self._sources[key] = (lambda: tensor) if tensor.requires_grad else weakref.ref(tensor), value
        self._versions[key] = version
        return value

    def _copied(self, tensor: Tensor) -> Value:
        value = Value(tensor)
        value.saved = self._copy_of_source(tensor)
        return value

    def _copy_of_source(self, tensor: Tensor) -> Tensor:
        return self._copies.of(tensor)

    def _recheck(self, *tensors: Tensor | None) -> None:
        """Has sources compared with their copies at the next use, since a write may not show in a version."""
        for tensor in tensors:
            self._versions.pop(id(tensor), None)

    def _remember(self, tensor: Tensor, value: Value) -> Value:
        key = id(tensor)
        self._live[key] = weakref.ref(tensor, lambda _: self._live.pop(key, None)), value
        return value

    def _target(self, tensor: Tensor) -> Value:
        """Returns the value of a tensor that is about to be written. A constant joins the tape."""
        if value := self.known_value(tensor):
            return value
        if (base := calls.base_of(tensor)) is None:
            return self._remember(tensor, self._copied(tensor))
        whole, offset = self._target(base), tensor.storage_offset() - base.storage_offset()
        view = Call(Tensor.as_strided, "as_strided", Kind.PLAIN)
        self._begin(view, (whole, tensor.shape, tensor.stride(), offset), {})
        view.outputs = [Value(tensor, view, whole)]
        self._append(view)
        return self._remember(tensor, view.outputs[0])

    # Calls

    def _records(self, name: str, kind: Kind, given: list[Tensor]) -> bool:
        """Whether a call on these tensors goes on the tape. Compiled code may hold parameters of its own."""
        is_involved = any(tensor.requires_grad or id(tensor) in self._live for tensor in given)
        may_reach = kind is Kind.COMPILED and torch.is_grad_enabled()
        return (is_involved or may_reach) and not (self.gave_up or calls.is_transforming())

    def _begin(self, call: Call, args: Any, kwargs: Any) -> None:
        """Fills in what the call gets, and the modes in which it runs."""
        call.args, call.kwargs = mapped((args, kwargs), Tensor, self._value)
        call.inputs = list(leaves_in((call.args, call.kwargs), Value))
        for value in call.inputs:
            value.reads += 1
        devices = filter(torch.is_autocast_enabled, ("cpu", "cuda")) if calls.is_any_autocast_on() else ()
        call.autocast = {each: torch.get_autocast_dtype(each) for each in devices}
        call.has_grad = torch.is_grad_enabled()

    def _end(self, call: Call, given: list[Tensor], results: list[Tensor]) -> None:
        """Fills in what the call gave, and puts it on the tape."""
        own = dict(zip(map(id, given), call.inputs, strict=False))
        for result in results:
            is_view = call.kind is Kind.PLAIN and (
                call.name in DETACHING or calls.base_of(result) is not None
            )
            viewed = call.inputs[0] if is_view and graph.shares_memory(result, given[0]) else None
            call.outputs.append(own.get(id(result)) or self._remember(result, Value(result, call, viewed)))
        if call.generators and all(map(torch.equal, call.generators, torch_states())):
            call.generators = None
        self._append(call)

    def _append(self, call: Call) -> None:
        if len(self.calls) >= MOST_CALLS:
            raise TapeFull(f"it made more than the {MOST_CALLS:,} torch calls that a recording may hold")
        call.position = len(self.calls)
        self.calls.append(call)

    def torch_call(self, function: Any, traits: Traits, args: Any, kwargs: Any) -> Any:
        """Makes a call of one of torch's own functions. It is recorded if it makes or changes a tensor."""
        __tracebackhide__ = True
        given, name = tensors_in((args, kwargs)), traits.name
        is_recorded = self._records(name, Kind.PLAIN, given)
        target = kwargs.get("out", given[0] if given and (traits.writes or kwargs.get("inplace")) else None)
        written = None
        if is_recorded and isinstance(target, Tensor):
            with self._guarded():
                written = self._before_write(target, name)
            is_recorded = written is not None
        if not is_recorded:
            self._recheck(target, *given if name == "data" else ())
            return function(*args, **kwargs)
        states = torch_states() if traits.may_draw else None
        result = function(*args, **kwargs)
        with self._guarded():
            results = tensors_in(result)
            moves_module = name in ("to", "cuda") and not (
                torch.is_grad_enabled() or self.known_value(given[0])
            )
            if name in _COMPARISONS:
                self.found_close.append(
                    (list(filter(None, map(self.known_value, given))), result is not False)
                )
            elif (written or set(map(id, results)) - set(map(id, given))) and not moves_module:
                if getattr(function, "__name__", None) == "__get__":
                    function = operator.attrgetter(name)  # which can be pickled
                call = Call(function, name, Kind.PLAIN, generators=states)
                self._begin(call, args, kwargs)
                self._end(call, given, results)
                if written:
                    _note_write(call, written, target)
        return result

    def _before_write(self, target: Tensor, name: str) -> Value | None:
        """Returns the value that is about to be written, or None if a leaf is being set up or updated."""
        known = self.known_value(target)
        if target.requires_grad and target.is_leaf if known is None else known.owner.leaf is not None:
            self._recheck(known.owner.leaf if known else target)
            return None
        if name == "set_":
            self._live.pop(id(target), None)
            return None
        return self._target(target)

    def whole_call(self, run: Any, call: Call, args: Any, kwargs: Any) -> Any:
        """Makes a call as one entry. Its arguments are copied first: it may overwrite them."""
        __tracebackhide__ = True
        with self.paused():
            given = tensors_in((args, kwargs))
            if not self._records(call.name, call.kind, given):
                return run(*args, **kwargs)
            versions = list(map(_version, given))
            with self._guarded():
                self._begin(call, args, kwargs)
                call.generators, call.python_generator = torch_states(), random.getstate()
            result = run(*args, **kwargs)
            if not self.gave_up:
                with self._guarded():
                    self._end_whole(call, given, versions, tensors_in(result))
            return result

    def _end_whole(
        self, call: Call, given: list[Tensor], versions: list[int | None], results: list[Tensor]
    ) -> None:
        if call.python_generator == random.getstate():
            call.python_generator = None
        call.hidden = list(map(self._source, self._hidden_leaves(call, given, results)))
        self._end(call, given, results)
        self._keep_results(call, given, results)
        self._recheck(*given)
        for value, tensor, version in zip(call.inputs, given, versions, strict=False):
            if value.producer and _version(tensor) != version:
                _note_write(call, value, tensor)

    def _hidden_leaves(self, call: Call, given: list[Tensor], results: list[Tensor]) -> list[Tensor]:
        return hidden_leaves(call, given, results)

    def _keep_results(self, call: Call, given: list[Tensor], results: list[Tensor]) -> None:
        for value, result in zip(call.outputs, results, strict=True):
            if value.producer is call:
                value.saved = self._copies.of(result)

    # Backward passes

    def backward(self, engine: Any, tensors: Differentiated, *, adds: bool, creates_graph: bool) -> Any:
        """Runs a backward pass, and keeps the gradients that it returns or `adds` to `.grad`."""
        __tracebackhide__ = True
        if self.gave_up or calls.is_transforming():
            return engine()
        with ExitStack() as handles:
            with self._guarded():
                backward = self._begin_backward(*tensors)
                for value in self._leaves.values() if adds else ():
                    if value.leaf is not None and value.leaf.requires_grad:
                        keep = functools.partial(self._keep_gradient, backward, value)
                        handles.enter_context(value.leaf.register_hook(keep))
            result = engine()
        if not self.gave_up:
            for value, gradient in zip(backward.wanted, result or (), strict=False):
                self._keep_gradient(backward, value, gradient)
            backward.has_returned = True
            self._recheck(*tensors[1], *(value.leaf for value in self._leaves.values()))
        return result

    def _begin_backward(
        self, roots: Sequence[Tensor], cotangents: Sequence[Tensor], inputs: Sequence[Tensor]
    ) -> Backward:
        stack = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(sys._getframe()))
        backward = Backward(
            len(self.calls),
            list(map(self._value, roots)),
            list(map(self._copies.of, cotangents)),
            [self.known_value(each) or self._leaves.get(id(each)) or self._source(each) for each in inputs],
            user_frame(stack) or "<input>:1",
        )
        self.backwards.append(backward)
        return backward

    def _keep_gradient(self, backward: Backward, value: Value, gradient: Tensor | None) -> None:
        if gradient is not None and not self.gave_up:
            with self._guarded():
                copy, earlier = self._copies.of(gradient), backward.gradients.get(value)
                # A reentrant backward brings it in parts.
                backward.gradients[value] = copy if earlier is None or backward.wanted else earlier + copy


def _version(tensor: Tensor) -> int | None:
    return None if tensor.is_inference() else graph.version_of(tensor)


def _is_unchanged(source: Value, tensor: Tensor) -> bool:
    copy = source.saved
    if copy is None or not (graph.is_plain(copy) and graph.is_plain(tensor)):
        return False
    is_alike = (source.dtype, source.device, copy.stride()) == (tensor.dtype, tensor.device, tensor.stride())
    with not_intercepting():  # a selective checkpoint counts the operators that it sees
        return is_alike and torch.equal(copy.to(tensor.device), tensor)


def _note_write(call: Call, value: Value, tensor: Tensor) -> None:
    call.written += [value] if value in call.inputs else []
    value.owner.writes.append(call)
    value.requires_grad |= tensor.requires_grad
    value.owner.requires_grad |= tensor.requires_grad

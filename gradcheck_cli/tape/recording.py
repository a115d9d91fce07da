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
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gradcheck_cli.isolation.messages import spoils_process
from gradcheck_cli.ops.generators import torch_states
from gradcheck_cli.system.frames import user_frame
from gradcheck_cli.tape import hooks
from gradcheck_cli.tape.copies import Copies, TapeFull
from gradcheck_cli.tape.entries import Backward, Call, Kind, Value, mapped, tensors_in
from gradcheck_cli.tape.reached import hidden_leaves, name_in_module
from gradcheck_cli.torch_internals import calls, graph, is_operator

MOST_CALLS = 500_000  # each takes about a kilobyte
# These take nothing of a tensor's numbers, or give no part of the forward.
_IGNORED = re.compile(
    r".*_like|new_.*|backward|grad|_grad|_base|requires_grad_?|retain_grad|shape|size|dim|ndim|"
    r"dtype|device|numel|stride|is_[a-z_]+|__len__|__hash__|__repr__|__format__|__deepcopy__|__reduce_ex__"
)
_IN_PLACE = re.compile(r"[a-z].*[^_]_|__setitem__|__i(add|sub|mul|truediv|div|pow|and|or|xor)__")
_RANDOM = re.compile(r"dropout|rrelu|gumbel|bernoulli|multinomial|normal|uniform|attention|lstm|gru|rnn_")
_COMPARISONS = ("allclose", "isclose", "equal")


class _Traits(NamedTuple):
    name: str
    is_ignored: bool
    is_custom: bool
    writes: bool
    may_draw: bool


@functools.lru_cache(maxsize=4096)
def _traits(function: Any) -> _Traits:
    name = getattr(function, "__name__", "")
    if name in ("__get__", "__set__"):
        attribute = getattr(function.__self__, "__name__", "")
        name = attribute if name == "__get__" or attribute != "data" else "set_"
    if is_operator(function):
        if not graph.is_built_in_operator(function):
            return _Traits(graph.operator_name(function), False, True, False, True)
        name = name.partition(".")[0]
    matches = _IGNORED.fullmatch(name), None, _IN_PLACE.fullmatch(name), _RANDOM.search(name)
    return _Traits(name, *map(bool, matches))


class _Mode(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        __tracebackhide__ = True
        if (tape := hooks.thread.tape) is None:
            return func(*args, **(kwargs or {}))
        if (traits := _traits(func)).is_ignored:
            if traits.name == "grad" and args and isinstance(args[0], Tensor):
                tape.on_grad_access(args[0])
            return func(*args, **(kwargs or {}))
        return tape.torch_call(func, traits, args, kwargs or {})


class Tape:
    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.backwards: list[Backward] = []
        self.found_close: list[tuple[Sequence[Value], bool]] = []  # what allclose and its kin were given
        self.gave_up: str | None = None  # why the recording ended early
        self._copies, self._mode = Copies(), _Mode()
        self._live: dict[int, tuple[object, Value]] = {}  # by id: the results of calls, and written constants
        self._sources: dict[int, tuple[Callable[[], Tensor | None], int | None, Value]] = {}  # with a version
        self._leaves: dict[int, Value] = {}  # the latest of each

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

    def on_grad_access(self, tensor: Tensor) -> None:
        """Is told of each use of a tensor's `.grad`, which is no part of the recording."""

    def on_sensitive(self, doing: str) -> None:
        self.give_up(TapeFull(f"it {doing}, which a recording would disturb"))

    def give_up(self, error: Exception) -> None:
        if spoils_process(type(error).__name__, str(error)) and not isinstance(error, TapeFull):
            raise error  # a GPU reports a kernel's fault to whichever call comes next
        ours = f"gradcheck-doctor itself failed to record it: {type(error).__name__}: {error}"
        self.gave_up = self.gave_up or (str(error) if isinstance(error, TapeFull) else ours)
        for held in (self.calls, self.backwards, self.found_close, self._live, self._sources, self._leaves):
            held.clear()

    # Values

    def known_value(self, tensor: Tensor) -> Value | None:
        """Returns the value that a recorded call made, if this is one."""
        entry = self._live.get(id(tensor))
        return entry[1] if entry and not (tensor.requires_grad and tensor.is_leaf) else None

    def _value(self, tensor: Tensor) -> Value:
        return self.known_value(tensor) or self._source(tensor)

    def _source(self, tensor: Tensor) -> Value:
        version = None if tensor.is_inference() else graph.version_of(tensor)
        reference, copied_at, value = self._sources.get(id(tensor), (lambda: None, None, None))
        if value is None or reference() is not tensor or value.requires_grad != tensor.requires_grad:
            value = None
        elif copied_at is not None and copied_at == version:
            return value
        if value is None or not self.is_unchanged(value, tensor):
            value = Value(tensor)
            value.saved = self.copy_of_source(tensor)
        if tensor.requires_grad:
            value.leaf, self._leaves[id(tensor)] = tensor, value
            value.name = value.name or name_in_module(tensor)
        # A weak reference would keep torch from swapping a parameter's contents.
        self._sources[id(tensor)] = (
            (lambda: tensor) if tensor.requires_grad else weakref.ref(tensor),
            version,
            value,
        )
        return value

    def copy_of_source(self, tensor: Tensor) -> Tensor:
        return self._copies.of(tensor)

    def is_unchanged(self, source: Value, tensor: Tensor) -> bool:
        copy = source.saved
        if copy is None or not (graph.is_plain(copy) and graph.is_plain(tensor)):
            return False
        is_alike = (source.dtype, source.device) == (tensor.dtype, tensor.device)
        return is_alike and copy.stride() == tensor.stride() and torch.equal(copy.to(tensor.device), tensor)

    def _recheck(self, tensor: Tensor | None) -> None:
        """Has a source compared with its copy at its next use, since a write may not show in its version."""
        if entry := self._sources.get(id(tensor)):
            self._sources[id(tensor)] = entry[0], None, entry[2]

    def _remember(self, tensor: Tensor, value: Value) -> Value:
        key, live = id(tensor), self._live
        live[key] = weakref.ref(tensor, lambda _: live.pop(key, None)), value
        return value

    def _target(self, tensor: Tensor) -> Value:
        """Returns the value of a tensor that is about to be written. A constant joins the tape."""
        if value := self.known_value(tensor):
            return value
        if (base := calls.base_of(tensor)) is None:
            value = Value(tensor)
            value.saved = self.copy_of_source(tensor)
            return self._remember(tensor, value)
        whole, offset = self._target(base), tensor.storage_offset() - base.storage_offset()
        view = self._begin(
            Tensor.as_strided, "as_strided", Kind.PLAIN, (base, tensor.shape, tensor.stride(), offset), {}
        )
        view.outputs = [Value(tensor, view, whole)]
        self.calls.append(view)
        return self._remember(tensor, view.outputs[0])

    # Calls

    def _begin(self, function: Any, name: str, kind: Kind, args: Any, kwargs: Any) -> Call:
        if len(self.calls) >= MOST_CALLS:
            raise TapeFull(f"it made more than the {MOST_CALLS:,} torch calls that a recording may hold")
        inputs: list[Value] = []

        def read(tensor: Tensor) -> Value:
            inputs.append(value := self._value(tensor))
            value.reads += 1
            return value

        args, kwargs = mapped(args, Tensor, read), kwargs and mapped(kwargs, Tensor, read)
        devices = ("cpu", "cuda") if calls.is_any_autocast_on() else ()
        autocast = {
            each: torch.get_autocast_dtype(each) for each in devices if torch.is_autocast_enabled(each)
        }
        return Call(
            len(self.calls), function, name, kind, args, kwargs, inputs, torch.is_grad_enabled(), autocast
        )

    def _end(
        self, call: Call, given: list[Tensor], results: list[Tensor], states: list[Tensor] | None
    ) -> None:
        for result in results:
            same = next(
                (value for value, tensor in zip(call.inputs, given, strict=False) if tensor is result), None
            )
            is_view = call.name in ("detach", "data") or calls.base_of(result) is not None
            first = call.inputs[0] if is_view and call.kind is Kind.PLAIN else None
            viewed = first if first and graph.shares_memory(result, given[0]) else None
            call.outputs.append(same or self._remember(result, Value(result, call, viewed)))
        if states and not all(map(torch.equal, states, torch_states())):
            call.generators = states
        self.calls.append(call)

    def _note_write(self, call: Call, value: Value, tensor: Tensor) -> None:
        value.owner.writes.append(call)
        value.requires_grad |= tensor.requires_grad
        value.owner.requires_grad |= tensor.requires_grad

    def torch_call(self, function: Any, traits: _Traits, args: Any, kwargs: Any) -> Any:
        __tracebackhide__ = True
        given, live = tensors_in((args, kwargs)), self._live
        if (
            self.gave_up
            or not any(t.requires_grad or id(t) in live for t in given)
            or calls.is_transforming()
        ):
            if traits.writes or traits.name == "data":
                self._recheck(args[0] if args else None)
            return function(*args, **kwargs)
        if traits.is_custom:
            return self.whole_call(function, function, traits.name, Kind.CUSTOM, args, kwargs)
        target = kwargs.get("out", given[0] if traits.writes or kwargs.get("inplace") else None)
        hooks.thread.tape = None
        try:
            value = None
            try:
                if isinstance(target, Tensor) and not (value := self._before_write(target, traits.name)):
                    given = []
                states = torch_states() if traits.may_draw else None
            except Exception as error:
                self.give_up(error)
            result = function(*args, **kwargs)
            try:
                results = tensors_in(result)
                if given and not self.gave_up and traits.name in _COMPARISONS:
                    self.found_close.append(
                        (list(filter(None, map(self.known_value, given))), result is not False)
                    )
                elif (
                    given
                    and not self.gave_up
                    and (value or any(all(r is not t for t in given) for r in results))
                ):
                    self._after_plain(
                        function, traits.name, args, kwargs, given, results, states, target, value
                    )
            except Exception as error:
                self.give_up(error)
            return result
        finally:
            hooks.thread.tape = self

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

    def _after_plain(
        self,
        function: Any,
        name: str,
        args: Any,
        kwargs: Any,
        given: list[Tensor],
        results: list[Tensor],
        states: list[Tensor] | None,
        target: Any,
        written: Value | None,
    ) -> None:
        if name in ("to", "cuda") and not torch.is_grad_enabled() and not self.known_value(given[0]):
            return  # a module is being moved
        if getattr(function, "__name__", None) == "__get__":
            function = operator.attrgetter(name)  # which can be pickled
        call = self._begin(function, name, Kind.PLAIN, args, kwargs)
        self._end(call, given, results, states)
        if written:
            self._note_write(call, written, target)

    def whole_call(
        self, run: Any, function: Any, name: str, kind: Kind, args: Any, kwargs: Any, uncompiled: Any = None
    ) -> Any:
        """Makes a call as one entry. Its arguments are copied first: it may overwrite them."""
        __tracebackhide__ = True
        with self.paused():
            given = tensors_in((args, kwargs))
            is_involved = any(t.requires_grad or id(t) in self._live for t in given)
            may_reach = kind is Kind.COMPILED and torch.is_grad_enabled()
            call = states = None
            if not self.gave_up and (is_involved or may_reach) and not calls.is_transforming():
                try:
                    call, states = self._begin(function, name, kind, args, kwargs), torch_states()
                    call.uncompiled, call.python_generator = uncompiled, random.getstate()
                    versions = [0 if t.is_inference() else graph.version_of(t) for t in given]
                    args, kwargs = self.arguments_for(call, args, kwargs)
                except Exception as error:
                    self.give_up(error)
            result = run(*args, **kwargs)
            if call and not self.gave_up:
                if call.python_generator == random.getstate():
                    call.python_generator = None
                try:
                    self._after_whole(call, given, versions, tensors_in(result), states)
                except Exception as error:
                    self.give_up(error)
            return result

    def arguments_for(self, call: Call, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """Returns what a whole call is to get. A subclass may plant an error here."""
        return args, kwargs

    def _after_whole(
        self,
        call: Call,
        given: list[Tensor],
        versions: list[int],
        results: list[Tensor],
        states: list[Tensor] | None,
    ) -> None:
        call.hidden = list(map(self._source, self.hidden_leaves(call, given, results)))
        self._end(call, given, results, states)
        for value, result in zip(call.outputs, results, strict=True):
            if value.producer is call:
                value.saved = self.copy_of_result(result)
        for value, tensor, version in zip(call.inputs, given, versions, strict=False):
            self._recheck(tensor)
            if value.producer and not tensor.is_inference() and graph.version_of(tensor) != version:
                self._note_write(call, value, tensor)

    def hidden_leaves(self, call: Call, given: list[Tensor], results: list[Tensor]) -> list[Tensor]:
        return hidden_leaves(call, given, results)

    def copy_of_result(self, tensor: Tensor) -> Tensor | None:
        return self._copies.of(tensor)

    # Backward passes

    def backward(self, run: Any, args: Any, kwargs: Any) -> Any:
        """Runs autograd's engine, whose arguments are roots, cotangents, two flags and the inputs."""
        __tracebackhide__ = True
        roots, cotangents, _, _, inputs = args[:5]
        is_whole = all(isinstance(each, Tensor) for each in (*roots, *cotangents, *inputs))
        with self.paused():
            if self.gave_up or not is_whole or calls.is_transforming():
                return run(*args, **kwargs)
            handles = []
            try:
                backward = self._begin_backward(roots, cotangents, inputs)
                for value in self._leaves.values() if kwargs.get("accumulate_grad") else ():
                    if value.leaf is not None and value.leaf.requires_grad:
                        handles.append(
                            value.leaf.register_hook(functools.partial(self._note, backward, value))
                        )
            except Exception as error:
                self.give_up(error)
            try:
                result = run(*args, **kwargs)
            finally:
                for handle in handles:
                    handle.remove()
            if not self.gave_up:
                for value, gradient in zip(backward.wanted or (), result or (), strict=False):
                    self._note(backward, value, gradient)
                backward.has_returned = True
                for tensor in (*cotangents, *(value.leaf for value in self._leaves.values())):
                    self._recheck(tensor)
            return result

    def _begin_backward(
        self, roots: Sequence[Tensor], cotangents: Sequence[Tensor], inputs: Sequence[Tensor]
    ) -> Backward:
        stack = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(sys._getframe()))
        backward = Backward(
            len(self.calls),
            list(map(self._value, roots)),
            list(map(self._copies.of, roots)),
            list(map(self._copies.of, cotangents)),
            [self.known_value(each) or self._leaves.get(id(each)) or self._source(each) for each in inputs]
            or None,
            user_frame(stack) or "<input>:1",
        )
        self.backwards.append(backward)
        return backward

    def _note(self, backward: Backward, value: Value, gradient: Tensor | None) -> None:
        if gradient is None or self.gave_up:
            return
        try:
            copy, earlier = self._copies.of(gradient), backward.gradients.get(value)
            # A reentrant backward brings it in parts.
            backward.gradients[value] = copy if earlier is None or backward.wanted else earlier + copy
        except Exception as error:
            self.give_up(error)

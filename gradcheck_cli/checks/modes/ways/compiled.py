"""torch.compile, one stage at a time, and torch's own opcheck on the registered operators that are called."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from gradcheck_cli.checks.modes.ways.base import OFF_TIES, Call, ControlFailed, ResultPair, Subject, Way
from gradcheck_cli.numerics.rerounding import shaken
from gradcheck_cli.ops.tensors import copy_of, dtype_name
from gradcheck_cli.torch_internals import intercepting_operators, is_overload, pytree, run_operator
from gradcheck_cli.torch_internals.modes import compiling_afresh

BACKENDS = {"Dynamo": "eager", "AOTAutograd": "aot_eager", "Inductor": "inductor"}
_TORCHS_OWN = ("aten", "prims", "prim", "profiler", "inductor")
# Its other tests compare compiled results at fixed tolerances, which the stages do with error bars.
_OPCHECK_TESTS = ("test_schema", "test_faketensor")
_OTHER_VALUES = ((OFF_TIES, 0.7), (0.0, 0.7), (OFF_TIES, 1.0))  # how far to shake, and then to scale
_MOST_GROWTH = 8  # in numbers, from the first shape to the second
_MOST_GROWN = 2**22  # numbers, past which only one size grows
_MOST_SIZES = 4  # that are tried


def compile_ways(subject: Subject, stages: Sequence[str] = tuple(BACKENDS)) -> Iterator[Way]:
    compiled = {stage: cache(partial(_compiled_by, subject, BACKENDS[stage])) for stage in stages}
    operators = _registered_calls(subject)
    if operators:
        yield Way("opcheck", "torch.library.opcheck runs", partial(_opcheck, subject, operators))

    def each_stage(suffix: str, then: str, run: Callable[[Callable[[], Call]], ResultPair]) -> Iterator[Way]:
        """A way needs the same call to work in the earlier stages, and the first call in its own."""
        for at, stage in enumerate(stages):
            backend = f"compiled with backend={BACKENDS[stage]!r}"
            when = f"the op, {backend}, is called again with {then}" if then else f"the op is {backend}"
            needs = (*([stage] if then else []), *(earlier + suffix for earlier in stages[:at]))
            yield Way(stage + suffix, when, partial(run, compiled[stage]), needs)

    yield from each_stage("", "", partial(_run_compiled, subject))
    # A value that was fixed while tracing is still right on the call that was traced.
    if other := subject.with_other_values(_OTHER_VALUES, subject.seed):
        yield from each_stage(" anew", "other values", partial(_run_after, subject, other))
    # Doubling keeps a size even, a multiple of a block and a power of two, which a kernel may rely on.
    if doubled := _grown(subject, lambda size: 2 * size):
        yield from each_stage(" again", _shapes(subject, doubled), partial(_run_compiled, doubled))
    # Values are not compared here, so any size will do.
    if operators and (odd := _grown(subject, lambda size: size + 1 if size % 2 == 0 else size + 3)):
        when = f"torch.library.opcheck runs with {_shapes(subject, odd)}"
        yield Way("opcheck again", when, partial(_opcheck, odd, _registered_calls(odd)), ("opcheck",))


def _compiled_by(subject: Subject, backend: str) -> Call:
    def wrap(op: Callable[..., Any]) -> Any:
        def model(*args: Any, **kwargs: Any) -> Any:
            return op(*args, **kwargs)

        return torch.compile(model, backend=backend)

    with compiling_afresh():
        return subject.wrapped(wrap)


def _run_compiled(subject: Subject, compiled: Callable[[], Call]) -> ResultPair:
    with compiling_afresh():
        got = subject.run(subject.pinning(compiled()), subject.tensors, subject.cotangents, pull=_pulled_once)
    return subject.pair(got)


def _run_after(first: Subject, second: Subject, compiled: Callable[[], Call]) -> ResultPair:
    """Traces the op on the first inputs, and returns its compiled results on the second."""
    first.runs_finitely()
    _run_compiled(first, compiled)
    return _run_compiled(second, compiled)


def is_compiler_on() -> bool:
    """Whether torch.compile traces at all. Turned off, it runs eager mode, which agrees with itself."""
    with compiling_afresh():
        traced = torch.compile(lambda t: t + 1 if torch.compiler.is_compiling() else t, backend="eager")
        return bool(traced(torch.zeros(())))


def _pulled_once(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor], cotangents: Sequence[Tensor]
) -> list[Tensor]:
    """Returns the gradients and frees the graph, as training does. A compiled backward reuses its buffers."""
    tracked = [at for at, output in enumerate(outputs) if output.requires_grad]
    if not tracked:
        return [torch.zeros_like(tensor) for tensor in inputs]
    pulled, given = [outputs[at] for at in tracked], [cotangents[at] for at in tracked]
    return [g.to_dense() for g in torch.autograd.grad(pulled, inputs, given, materialize_grads=True)]


def _registered_calls(subject: Subject) -> list[tuple[str, Any, Any]]:
    """Returns the stage, operator and arguments of the first call of each operator that is not torch's."""
    calls: dict[Any, tuple[str, Any, Any]] = {}
    stage = ["forward"]

    def note(func: Any, args: Any, kwargs: Any) -> Any:
        if is_overload(func) and func.namespace not in _TORCHS_OWN and func not in calls:
            copies = pytree().tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), (args, kwargs))
            calls[func] = stage[0], func, copies
        return run_operator(func, args, kwargs)

    def call(*tensors: Tensor) -> Sequence[Tensor]:
        outputs = subject.call(*tensors)
        stage[0] = "backward"
        return outputs

    cotangents = subject.cotangents
    with intercepting_operators(note):
        subject.run(call, subject.tensors, cotangents, eager=True)
    return list(calls.values())


def _opcheck(subject: Subject, calls: list[tuple[str, Any, Any]]) -> None:
    """Raises what opcheck raises on these calls, unless it fails on their dtypes whatever the operator."""
    unusable = []
    for (stage, operator, arguments), test in itertools.product(calls, _OPCHECK_TESTS):
        subject.enter(stage)
        args, kwargs = pytree().tree_map_only(Tensor, copy_of, arguments)
        try:
            torch.library.opcheck(operator, args, kwargs, test_utils=test)
        except Exception:
            if (dtype := _dtype_that_fails(test, arguments)) is None:
                raise
            unusable.append(f"opcheck's {test} fails on any operator that takes {dtype}")
    if unusable:
        raise ControlFailed(unusable[0])


def _dtype_that_fails(test: str, arguments: Any) -> str | None:
    """Returns the dtype of an argument on which this test of opcheck fails even for torch's own clone."""
    for tensor in (leaf for leaf in pytree().tree_leaves(arguments) if isinstance(leaf, Tensor)):
        try:
            torch.library.opcheck(torch.ops.aten.clone.default, (copy_of(tensor),), test_utils=test)
        except Exception:
            return dtype_name(tensor.dtype)
    return None


def _shapes(subject: Subject, other: Subject) -> str:
    rows = zip(subject.names, subject.tensors, other.tensors, strict=True)
    changed = [f"{name} of shape {list(new.shape)}" for name, old, new in rows if old.shape != new.shape]
    return " and ".join(changed[:2])


def _grown(subject: Subject, grow: Callable[[int], int]) -> Subject | None:
    """Returns the op on larger inputs that eager mode takes, or None. Equal sizes grow together."""
    start = sum(tensor.numel() for tensor in subject.tensors)
    sizes = dict.fromkeys(size for tensor in subject.tensors for size in tensor.shape if size > 1)
    grown = subject
    for size in list(sizes)[:_MOST_SIZES]:
        every = [[axis for axis, length in enumerate(t.shape) if length == size] for t in subject.tensors]
        leading = [axes[:1] if axes[:1] == [0] else [] for axes in every]
        of_first = [leading[0], *([] for _ in leading[1:])]
        # First apart, so that a square input stops being one.
        for axes in (leading, of_first, every):
            tensors = [_repeated(t, own, grow(size)) for t, own in zip(grown.tensors, axes, strict=True)]
            room = start * _MOST_GROWTH if start < _MOST_GROWN or grown is subject else 0
            if any(axes) and sum(math.prod(tensor.shape) for tensor in tensors) <= room:
                candidate = subject.at(shaken(tensors, OFF_TIES, subject.seed, zeros=False))
                if candidate.runs_finitely():
                    grown = candidate
                    break
    return None if grown is subject else grown


def _repeated(tensor: Tensor, axes: list[int], length: int) -> Tensor:
    """Returns the tensor with its slices repeated until each of these axes has that length."""
    grown = tensor.detach()
    for axis in axes:
        grown = grown.index_select(axis, torch.arange(length, device=grown.device) % grown.shape[axis])
    return grown.requires_grad_(tensor.requires_grad)

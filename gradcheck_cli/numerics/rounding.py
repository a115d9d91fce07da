"""Runs a function of torch's operators, in float64 or as it is, with every step rounded to fewer bits.

Each run rounds to a grid that is stretched by another factor, so runs differ as two kernels do. Unlike random
noise, a grid keeps zeros, order and equality, on which masks, `amax` and `relu` rely.
"""

from __future__ import annotations

import contextlib
import functools
import math
import random
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from gradcheck_cli.isolation.pulse import Pulse
from gradcheck_cli.numerics.indexed_sums import SIXTEEN_BITS
from gradcheck_cli.ops.flat_op import FlatFunction
from gradcheck_cli.ops.tensors import as_real, dense_among, is_inexact, random_signed, typical
from gradcheck_cli.ops.under_test import pull_back
from gradcheck_cli.rounding.formats import FLOAT32, FLOAT64, Format, format_of
from gradcheck_cli.rounding.tolerances import NEGLIGIBLE
from gradcheck_cli.torch_internals import (
    intercepting_operators,
    is_overload,
    pytree,
    run_operator,
    running_node,
    schema_of,
)

# From inputs and cotangents to results: the outputs, and then the gradients.
Run = Callable[[Sequence[Tensor], Sequence[Tensor]], list[Tensor]]

# A cast to an 8-bit float is part of the function, and stays.
_WIDER = {
    **dict.fromkeys((torch.bfloat16, torch.float16, torch.float32), torch.float64),
    **dict.fromkeys((torch.complex32, torch.complex64), torch.complex128),
}
_OFF_ZERO = 2.0**-40  # of the other entries: below every format's rounding but float64's
_PERIODIC = ("sin", "cos", "tan", "polar")


def bits_of(rounding: Format) -> int:
    """Returns the significant bits of each step. Wide formats get fewer, since their sums round inside."""
    unit = rounding.eps / 2 if rounding.is_narrow else NEGLIGIBLE * rounding.allowance
    return round(-math.log2(unit))


def exact_bits(rounding: Format) -> int:
    return 1 - round(math.log2(rounding.eps))


@dataclass(frozen=True)
class Grid:
    """One way to round a run."""

    format: Format
    input_bits: int  # of the checked inputs and the cotangents
    step_bits: int  # of each number that is computed from those; no fewer
    seed: int
    breaks_ties: bool = False  # equal inputs part, and zeros take a sign
    moves_one: bool = False  # 1 is not on the grid, so a probability may pass it
    reuses_outputs: bool = False  # a backward step that reads its forward's output finds it rounded

    @functools.cached_property
    def stretch(self) -> float:
        draw, half = random.Random(self.seed), 2 ** (self.input_bits - 1)
        return draw.uniform(0.5, 1) if self.moves_one else (draw.randrange(half, 2 * half) | 1) / (2 * half)

    def round_(self, values: Tensor, bits: int) -> None:
        """Moves each float64 number to the nearest point of the stretched grid."""
        stretch = self.stretch
        _cut_(values.mul_(stretch), bits, to_nearest=True)
        if self.format.smallest > FLOAT32.smallest / FLOAT32.eps:  # it underflows where float32 does not
            fine = self.format.smallest * 2.0 ** (self.input_bits - bits)
            values.div_(fine).round_().mul_(fine)
        values.div_(stretch)

    def round_input_(self, values: Tensor, position: int) -> None:
        """Rounds an input, apart from numbers that would underflow, and parts its ties if the grid does."""
        kept = values.abs() < self.format.smallest
        small = values.clone()
        self.round_(values, self.input_bits)
        values.copy_(torch.where(kept, small, values))
        if self.breaks_ties:
            shake = random_signed(values, self.seed * 1009 + position)
            steps = (values.abs() * 2.0**-self.input_bits).nan_to_num_(0.0, 0.0)
            values.addcmul_(shake, steps.masked_fill_(values == 0, _OFF_ZERO * (typical(values) or 1.0)))


def _cut_(values: Tensor, bits: int, *, to_nearest: bool) -> None:
    """Keeps that many significant bits of float64 numbers. Zeros and infinities stay as they are."""
    dropped = exact_bits(FLOAT64) - bits
    if dropped > 0:
        pattern = values.view(torch.int64)
        (pattern.add_(1 << (dropped - 1)) if to_nearest else pattern).bitwise_and_(-1 << dropped)


def _is_exact_in(rounding: Format, values: Tensor) -> bool:
    """Whether these float64 numbers have no more significant bits than the format."""
    dropped = exact_bits(FLOAT64) - exact_bits(rounding)
    return not (values.view(torch.int64) & ((1 << dropped) - 1)).any()


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(_WIDER.get(tensor.dtype, tensor.dtype))


@functools.cache
def _reused_output(func: Any) -> int | None:
    """Returns the position of the argument in which a backward operator gets its forward's output."""
    names = [argument.name for argument in schema_of(func).arguments]
    return names.index("output") if "backward" in func.name() and "output" in names else None


def _with_rounded_output(func: Any, args: Any, grid: Grid) -> Any:
    """Gives all entries of a reused output the same relative error.

    A fused backward takes a row's statistic from the op's own rounded output, so the row shares its error.
    In a plain version the errors of the row's entries are independent, and average out.
    """
    if (at := _reused_output(func)) is None or at >= len(args):
        return args
    return (*args[:at], args[at] * (1 + (-1) ** grid.seed * 2.0 ** -(grid.input_bits + 0.5)), *args[at + 1 :])


@contextlib.contextmanager
def _as_float64(tensor: Tensor) -> Iterator[Tensor]:
    """Yields the tensor's real numbers in float64, and keeps the changes that are made to them."""
    values = as_real(tensor)
    yield (wide := values.double())
    values.copy_(wide)


def _run_widened(func: Any, args: Any, kwargs: Any, given: list[Tensor], written: Sequence[Any]) -> Any:
    """Runs an operator in float64, whatever the function casts to. What it writes into keeps its dtype."""

    def widen(values: Any, kept: Sequence[Any]) -> Any:
        return pytree().tree_map_only(
            Tensor, lambda t: t if any(t is k for k in kept) else widened(t), values
        )

    if any(tensor.dtype in _WIDER for tensor in given):
        args, kwargs = widen((args, kwargs), written)
    # Random numbers are drawn as the op would draw them.
    if kwargs.get("dtype") in _WIDER and torch.Tag.nondeterministic_seeded not in func.tags:
        kwargs = {**kwargs, "dtype": _WIDER[kwargs["dtype"]]}
    result = run_operator(func, args, kwargs)
    return result if isinstance(result, Tensor) and result.dtype not in _WIDER else widen(result, given)


@dataclass
class RoundedRun:
    """Runs a function once, and rounds the result of each operator in it to the grid, if there is one."""

    grid: Grid | None
    widens: bool  # everything is computed in float64
    frozen: Sequence[int] = ()  # inputs that are rounded as if they required grad
    spares_exact: bool = False  # what the grid's format holds exactly, as a copy of a constant, stays so
    has_derived_angles: bool = False  # set by the run
    # What comes from no checked or 16-bit input, such as a table of angles, no kernel keeps in 16 bits.
    derived: weakref.WeakSet[torch.UntypedStorage] = field(default_factory=weakref.WeakSet)

    def admit(self, tensors: Sequence[Tensor], cotangents: Sequence[Tensor]) -> tuple[list[Tensor], ...]:
        """Returns copies of both, in which the checked inputs and the cotangents are rounded."""
        inputs = [
            self._copy(t, at, checked=t.requires_grad or at in self.frozen).requires_grad_(t.requires_grad)
            for at, t in enumerate(tensors)
        ]
        return inputs, [self._copy(u, -1 - at, checked=True) for at, u in enumerate(cotangents)]

    def run(self, function: Run, tensors: Sequence[Tensor], cotangents: Sequence[Tensor]) -> list[Tensor]:
        """Returns the results as numbers."""
        arguments = self.admit(tensors, cotangents)
        with intercepting_operators(self._handle):
            results = function(*arguments)
        return as_numbers(results)

    def _copy(self, tensor: Tensor, position: int, *, checked: bool) -> Tensor:
        if not is_inexact(tensor):
            return tensor.clone()
        wide = torch.complex128 if tensor.is_complex() else torch.float64
        copy = tensor.detach().resolve_conj().to(wide if self.widens else tensor.dtype, copy=True)
        if checked and self.grid:
            with _as_float64(copy) as values:
                self.grid.round_input_(values, position)
        # A constant in 16 bits may be data, and a kernel may compute on it in that dtype.
        if checked or tensor.dtype in SIXTEEN_BITS:
            self.derived.add(copy.untyped_storage())
        return copy

    def _handle(self, func: Any, args: Any, kwargs: Any) -> Any:
        if not is_overload(func) or func.is_view:
            return run_operator(func, args, kwargs)
        name, given = func.overloadpacket.__name__, dense_among(*args, *kwargs.values())
        written = args[:1] if name.endswith("_") else (kwargs.get("out"),)
        if self.grid and self.grid.reuses_outputs:
            args = _with_rounded_output(func, args, self.grid)
        if self.widens:
            result = _run_widened(func, args, kwargs, given, written)
        else:
            result = run_operator(func, args, kwargs)
        if self.grid:
            self._round(self.grid, name.rstrip("_"), dense_among(result), given, written)
        return result

    def _round(
        self, grid: Grid, operator: str, results: list[Tensor], given: list[Tensor], written: Sequence[Any]
    ) -> None:
        """Rounds what an operator has computed: to the grid if it is derived, and else as float32 would."""
        storages = [tensor.untyped_storage() for tensor in given]
        is_derived = any(s in self.derived for s, t in zip(storages, given, strict=True) if is_inexact(t))
        if is_derived and (operator in _PERIODIC or (operator == "exp" and given[0].is_complex())):
            self.has_derived_angles = True
        # A sum in the backward may be the statistic that a fused kernel takes from its rounded output.
        bits = grid.input_bits if operator == "sum" and running_node() is not None else grid.step_bits
        for result in filter(is_inexact, results):
            is_new = all(result.untyped_storage() is not storage for storage in storages)
            if not (is_new or any(result is tensor for tensor in written)):
                continue
            if is_derived:
                self.derived.add(result.untyped_storage())  # through a cast to 8 bits too
            if 0 in result.stride() or result.itemsize == 1 or (self.widens and result.dtype in _WIDER):
                continue
            # Storing the result would undo a rounding to as many bits as its dtype has.
            most = exact_bits(format_of(str(result.dtype))) - 1
            with _as_float64(result) as values:
                if self.spares_exact and _is_exact_in(grid.format, values):
                    continue
                if is_derived:
                    grid.round_(values, min(bits, most))
                elif grid.format != FLOAT64 and result.itemsize > 2:
                    _cut_(values, min(exact_bits(FLOAT32), most), to_nearest=False)


def as_numbers(results: Sequence[Tensor]) -> list[Tensor]:
    """Returns float64 copies. A complex tensor gains a last axis of two."""
    dense = (result.detach() if result.layout == torch.strided else result.to_dense() for result in results)
    return [as_real(result).to(torch.float64, copy=True) for result in dense]


@dataclass(frozen=True)
class PlainFunction:
    """A function whose operators torch can see. Its results are its outputs, and then its gradients."""

    call: FlatFunction
    outputs: int | None  # how many of them count, if not all
    pulled: Sequence[int]  # those that get a cotangent
    pulse: Pulse
    always_records: bool = False  # a graph, even if no output gets a cotangent
    frozen: Sequence[int] = ()  # this and the next are for its `RoundedRun`
    spares_exact: bool = False

    def results(self, tensors: Sequence[Tensor], cotangents: Sequence[Tensor]) -> list[Tensor]:
        """Returns them in the tensors' own dtypes. It may write into its inputs, so it gets copies."""
        self.pulse.enter("probe")
        leaves = [tensor.detach().requires_grad_(tensor.requires_grad) for tensor in tensors]
        with torch.set_grad_enabled(self.always_records or bool(self.pulled)):
            outputs = self.call(*(leaf.clone() for leaf in leaves))[: self.outputs]
        if not self.pulled:
            return list(outputs)
        pulled = [outputs[index] for index in self.pulled]
        given = [u.to(output.dtype) for u, output in zip(cotangents, pulled, strict=True)]
        gradients = pull_back(pulled, [leaf for leaf in leaves if leaf.requires_grad], given)
        return [result.detach() for result in (*outputs, *gradients)]

    def in_float64(
        self, tensors: Sequence[Tensor], cotangents: Sequence[Tensor], grid: Grid | None = None
    ) -> list[Tensor]:
        """Returns the results as numbers: exact ones, or with each step rounded to the grid."""
        with sdpa_kernel(SDPBackend.MATH):  # fused attention would hide its steps
            return RoundedRun(grid, True, self.frozen, self.spares_exact).run(
                self.results, tensors, cotangents
            )

    def makes_angles_from_constants(self, tensors: Sequence[Tensor]) -> bool:
        """Whether it takes a sine or a cosine of what comes from a 16-bit input without a gradient."""
        exact = exact_bits(FLOAT64)
        forward = RoundedRun(Grid(FLOAT64, exact, exact, 0), widens=True)
        # Once they are in float64 and need no gradient, nothing derives from the checked inputs.
        constants = [widened(t.detach()) if t.requires_grad else t for t in tensors]
        forward.run(replace(self, pulled=()).results, constants, ())
        return forward.has_derived_angles

"""Turns an op into the function that autograd differentiates by convention.

Autograd treats what is detached or rounded as a constant, and a few of torch's operators define their
gradient on part of the space only. So the first call's values are kept, and later calls are held to them.
The invariant: at the first call's inputs the op's outputs are unchanged, and no backward is replaced.
"""

from __future__ import annotations

import inspect
import traceback
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gradcheck_cli.isolation.messages import Convention, ConventionUse
from gradcheck_cli.ops.flat_op import FlatFunction, FlatOp
from gradcheck_cli.ops.shield import writable_copies
from gradcheck_cli.ops.tensors import copies_of, is_inexact
from gradcheck_cli.system.frames import user_frame
from gradcheck_cli.torch_internals import pytree
from gradcheck_cli.torch_internals.autograd import as_outside_functions, is_inside_function

_STOPS = (
    *(torch.detach, torch.tensor, Tensor.detach, Tensor.data.__get__, Tensor.new_tensor),  # type: ignore[attr-defined]
    *(Tensor.item, Tensor.tolist, Tensor.numpy, Tensor.__float__, Tensor.__complex__),
)
# Operators go by their name in torch, torch.linalg, Tensor or torch.ops.aten.
_READ_ONE_TRIANGLE = {"cholesky", "cholesky_ex", "eigh", "eigvalsh"}
_DO_SO_IF_HERMITIAN = {"pinv"}
_POSITION_OF_FACTOR = {"cholesky_inverse": 0, "cholesky_solve": 1}
_HAVE_PHASES = {"eigh", "eig", "svd"}
# Neither sign nor a comparison: holding those would excuse a wrong gradient at the very point of a branch.
_ROUND = {"round", "floor", "ceil", "trunc", "fix", "floor_divide", "floordiv", "bucketize", "searchsorted"}
_MAY_CAST = {"to", "type", "long", "int", "short", "char", "byte"}
_WRAP_AROUND = {"frac", "remainder", "fmod", "mod"}


def _name_of(func: Any) -> str:
    """Returns the name of one of torch's own operators, or nothing for a user's."""
    func = getattr(func, "overloadpacket", func)
    home = getattr(func, "__module__", None) or "torch"
    is_users = home.partition(".")[0] != "torch" or ("._ops." in home and not home.endswith(".aten"))
    return "" if is_users else getattr(func, "__name__", "").removeprefix("linalg_")


def _users_line() -> str | None:
    return user_frame(
        (frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(inspect.currentframe())
    )


class Conventions(TorchFunctionMode):
    """Records in the first call what each convention holds fixed, and puts that into later calls."""

    def __init__(self, kinds: Collection[Convention]) -> None:
        super().__init__()
        self.kinds = kinds
        self.first_values: dict[ConventionUse, list[Tensor]] = {}
        self.only: Collection[ConventionUse] | None = None  # the uses to keep to, if not all
        self._met: Counter[ConventionUse] = Counter()
        self._is_first_call, self._grad_is_off = True, False
        self._turned_off_at: str | None = None

    def around(self, call: FlatFunction) -> FlatFunction:
        def within_conventions(*tensors: Tensor) -> tuple[Tensor, ...]:
            self._met.clear()
            self._grad_is_off = False
            with as_outside_functions(), self:
                outputs = call(*tensors)
            self._is_first_call = False
            return outputs

        return within_conventions

    def _first(self, kind: Convention, operator: str, value: Tensor) -> Tensor | None:
        """Returns what stood in this value's place in the first call, or None to leave it as it is."""
        if kind not in self.kinds or value.layout != torch.strided or value.is_nested:
            return None
        use = ConventionUse(kind, operator, self._turned_off_at if operator == "no_grad" else _users_line())
        turn = self._met[use]
        self._met[use] += 1
        if self._is_first_call:
            self.first_values.setdefault(use, []).append(value.detach().clone())
        values = self.first_values.get(use, [])
        is_held = turn < len(values) and (self.only is None or use in self.only)
        return values[turn].to(value.dtype) if is_held and values[turn].shape == value.shape else None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = _name_of(func), dict(kwargs or {})
        self._note_grad_mode()
        # Inside a Function's forward nothing is recorded anyway, so a detach there stops no gradient.
        if self._grad_is_off or (func in _STOPS and not is_inside_function()):
            operator = "no_grad" if self._grad_is_off else name.replace("__get__", "data").strip("_")
            args, kwargs = pytree().tree_map_only(Tensor, self._stopped(operator), (args, kwargs))
        elif name in _READ_ONE_TRIANGLE or (name in _DO_SO_IF_HERMITIAN and kwargs.get("hermitian")):
            args, kwargs = _with_operand(0, lambda matrix: self._symmetric(name, matrix), args, kwargs)
        elif (at := _POSITION_OF_FACTOR.get(name)) is not None:
            upper = any(value is True for value in (*args, *kwargs.values()))
            args, kwargs = _with_operand(at, lambda f: self._triangular(name, f, upper), args, kwargs)
        result = func(*args, **kwargs)
        self._note_grad_mode()
        if _rounds(name.strip("_"), args, kwargs, result):
            return self._on_its_step(name, result)
        if name.strip("_") in _WRAP_AROUND and not kwargs and result is not args[0]:
            return self._unwrapped(name, result, *args)
        if name == "embedding":
            return self._padded(result, args, kwargs)
        return self._in_phase(name, result) if name in _HAVE_PHASES else result

    def _note_grad_mode(self) -> None:
        """Follows the user's own no_grad. A Function's forward inherits it from its caller."""
        if not is_inside_function() and self._grad_is_off == torch.is_grad_enabled():
            self._grad_is_off, self._turned_off_at = not self._grad_is_off, _users_line()

    def _stopped(self, operator: str) -> Callable[[Tensor], Tensor]:
        def stopped(tensor: Tensor) -> Tensor:
            first = self._first("stop-gradient", operator, tensor) if tensor.requires_grad else None
            return tensor if first is None or self._is_first_call else first.clone().requires_grad_()

        return stopped

    def _symmetric(self, name: str, matrix: Tensor) -> Tensor:
        """Keeps only the symmetric part of the matrix's change."""
        if (first := self._first("symmetric", name, matrix)) is None:
            return matrix
        change = matrix - first
        return first + (change + change.mH) / 2

    def _triangular(self, name: str, factor: Tensor, upper: bool) -> Tensor:
        """Drops the gradient of the triangle that the operator does not read."""
        if self._first("triangular", name, factor) is None:
            return factor
        return factor.triu() if upper else factor.tril()

    def _padded(self, rows: Tensor, args: Any, kwargs: dict[str, Any]) -> Tensor:
        """Holds the rows that were looked up at `padding_idx`."""
        padding = kwargs.get("padding_idx", args[2] if len(args) > 2 else None)
        index, table = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)][:2]
        if index.is_floating_point():  # torch.embedding takes the table first, and -1 for no padding
            index, table, padding = table, index, None if padding == -1 else padding
        if padding is None or (first := self._first("padding", "embedding", rows)) is None:
            return rows
        change: Tensor = (first - rows.detach()) * (index == padding % len(table))[..., None]
        return rows + change  # and not `where`, which would hide the backward's own treatment of that row

    def _on_its_step(self, name: str, rounded: Tensor) -> Tensor:
        if (first := self._first("steps", name.strip("_"), rounded)) is None:
            return rounded
        change = (first - rounded.detach()).nan_to_num(0.0, 0.0, 0.0)
        return rounded.add_(change) if name.endswith("_") else rounded + change

    def _unwrapped(self, name: str, remainder: Tensor, value: Tensor, period: Any = 1) -> Tensor:
        """Holds the number of whole periods that were taken off."""
        periods = ((value - remainder) / period).detach().round()
        first = self._first("steps", name.strip("_"), periods) if remainder.is_floating_point() else None
        return remainder if first is None else remainder + ((periods - first) * period).detach()

    def _in_phase(self, name: str, result: Any) -> Any:
        """Turns each eigenvector or singular vector to the phase or sign that it had in the first call."""
        parts = list(result)
        at = 0 if name == "svd" else 1
        if (first := self._first("phase", name, parts[at])) is None:
            return result
        phases = (parts[at].conj() * first).sum(-2, keepdim=True).sgn()
        phases = phases if phases.is_complex() else phases.detach()
        parts[at] = parts[at] * phases
        if name == "svd":
            is_adjoint = hasattr(result, "Vh")
            right = parts[2].mH if is_adjoint else parts[2]
            paired = parts[1].shape[-1]
            right = torch.cat([right[..., :paired] * phases[..., :paired], right[..., paired:]], -1)
            parts[2] = right.mH.resolve_conj() if is_adjoint else right
        return type(result)(parts)


def _rounds(name: str, args: Any, kwargs: dict[str, Any], result: Any) -> bool:
    """Whether this call turned real numbers into whole ones."""
    if not (
        isinstance(result, Tensor) and any(isinstance(a, Tensor) and a.is_floating_point() for a in args)
    ):
        return False
    if name in _MAY_CAST:
        return not is_inexact(result) and result.dtype != torch.bool
    return name in _ROUND or bool(kwargs.get("rounding_mode"))


def _with_operand(
    position: int, change: Callable[[Tensor], Tensor], args: Any, kwargs: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """Returns the arguments with one of their leading tensors changed, be it positional or a keyword."""
    if position < len(args):
        return (*args[:position], change(args[position]), *args[position + 1 :]), kwargs
    key = [key for key, value in kwargs.items() if isinstance(value, Tensor)][position - len(args)]
    return args, kwargs | {key: change(kwargs[key])}


def within_conventions(flat: FlatOp, kinds: Collection[Convention]) -> FlatOp:
    call = Conventions(kinds).around(flat.call)
    if "phase" in kinds:
        # Every check may get this form, and to them an op that learns from its first call would have state.
        call(*writable_copies(copies_of(flat.tensors)))
    return replace(flat, call=call, reference=flat.reference and Conventions(kinds).around(flat.reference))

"""Builds a user's own op, with its inputs, for each dtype and seed."""

from __future__ import annotations

import copy
import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gradcheck_cli.ops.drawing import InputsAhead
from gradcheck_cli.ops.flat_op import FlatOp, SetupError
from gradcheck_cli.ops.flatten import flatten_call
from gradcheck_cli.ops.generators import seed_generators
from gradcheck_cli.ops.holders import Holders
from gradcheck_cli.ops.importing import import_symbol, make_importable
from gradcheck_cli.ops.inputs import ArgumentMaker
from gradcheck_cli.ops.modules import cast_if_module, copy_of_module, initialize_lazy_modules
from gradcheck_cli.ops.reach import Reach
from gradcheck_cli.ops.signatures import applied
from gradcheck_cli.ops.variations import in_sizes_of
from gradcheck_cli.plans.cases import Case, without_case
from gradcheck_cli.results.model import Params
from gradcheck_cli.spec.sources import Symbol, TargetSource
from gradcheck_cli.torch_internals import set_lazy_bits

AnyFunction = Callable[..., Any]
CallArguments = tuple[Sequence[Any], dict[str, Any]]


def prepare_to_import(source: TargetSource) -> None:
    make_importable(source.import_roots)
    # What a file draws as it is imported, such as an instance's weights, is then alike in every worker.
    seed_generators(0, idle_gpus=True)


class TargetFactory:
    """Imports a spec's op, and makes it with its inputs at any dtype, device, params and seed."""

    def __init__(self, source: TargetSource) -> None:
        prepare_to_import(source)
        self.source = source
        self._ahead = InputsAhead(source.arguments)
        self.target = _import_callable(source.target)
        self.factory = _import_callable(source.factory) if source.factory else None
        self.reference = _import_callable(source.reference) if source.reference else None

    def __call__(self, dtype: str, device: str, params: Params, seed: int) -> FlatOp:
        source, case = self.source, Case.among(params)
        maker = ArgumentMaker(getattr(torch, dtype), torch.device(device), without_case(params))
        seed_generators(seed, idle_gpus=True)
        if self.factory:
            args, kwargs = _call_factory(self.factory, maker), maker.make(source.arguments.kwargs)
        else:
            args, kwargs = self._ahead.arguments(maker, seed)
        built = source.constructor
        flat = flatten_target(
            self.target,
            self.reference,
            in_sizes_of(case, (args, kwargs)),
            None if built is None else lambda: in_sizes_of(case, maker.arguments(built)),
            source.names,
            maker.dtype,
            maker.device,
            Reach if self.factory else Holders,
        )
        return dataclasses.replace(flat, tensors=_copies(flat.tensors))


def flatten_target(
    target: AnyFunction,
    reference: AnyFunction | None,
    arguments: CallArguments,
    constructor: Callable[[], CallArguments] | None,
    names: Sequence[str] | None,
    dtype: torch.dtype,
    device: torch.device | str,
    find_holders: type[Holders] = Holders,
) -> FlatOp:
    """Flattens a spec's op and reference, with any module in them fresh and in this dtype and device."""
    cast = functools.partial(cast_if_module, dtype=dtype, device=torch.device(device))
    op = cast(_instantiate(applied(target), constructor))
    if (reference := applied(reference)) is not None:
        reference = cast(_instantiate(reference, constructor if isinstance(reference, type) else None))
    for function in (op, reference):
        initialize_lazy_modules(function, *arguments)
    return flatten_call(op, *arguments, names=names, reference=reference, find_holders=find_holders)


def _instantiate(target: AnyFunction, constructor: Callable[[], CallArguments] | None) -> AnyFunction:
    """Returns the thing to call: what a class or a builder makes, or else a copy of a module."""
    if constructor is None and not isinstance(target, type):
        return copy_of_module(target)
    args, kwargs = constructor() if constructor else ((), {})
    _require_fit(target, args, kwargs, "give its arguments as 'constructor: {name: value}'")
    op: AnyFunction = target(*args, **kwargs)
    if not callable(op):
        raise SetupError(f"'constructor' must build a module or function, but gave a {type(op).__name__}")
    return op


def _import_callable(symbol: Symbol) -> AnyFunction:
    function: AnyFunction = import_symbol(symbol)
    if not callable(function):
        raise SetupError(f"{symbol} cannot be called: its type is {type(function).__name__}")
    return function


def _call_factory(factory: AnyFunction, maker: ArgumentMaker) -> list[Any]:
    params = copy.deepcopy(maker.params)
    call = ", ".join(["dtype", "device", *(f"{name}=..." for name in params)])
    _require_fit(factory, (maker.dtype, maker.device), params, f"a factory is called as make_inputs({call})")
    made = factory(maker.dtype, maker.device, **params)
    if isinstance(made, Tensor):
        return [made]
    if not isinstance(made, tuple | list):
        raise SetupError(f"the factory must return the tuple of arguments, not a {type(made).__name__}")
    return list(made)


def _require_fit(function: AnyFunction, args: Any, kwargs: dict[str, Any], advice: str) -> None:
    """Raises SetupError, with this advice, if the function's signature does not take these arguments."""
    try:
        inspect.signature(function, follow_wrapped=False).bind(*args, **kwargs)
    except TypeError as error:
        raise SetupError(f"{getattr(function, '__name__', function)}: {error}; {advice}") from None
    except ValueError:
        pass  # no signature to check: the call itself will tell


def _copies(tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """Returns copies with the same strides and shared storage. A factory may hand out a tensor twice."""
    memo: dict[int, Any] = {}
    # The numbers as stored: a copy would resolve a lazy conjugate, which an op may overlook.
    plain = [set_lazy_bits(tensor.detach(), like=torch.empty(0)) for tensor in tensors]
    # Compressed sparse tensors and nested ones refuse a deep copy.
    copies = [
        t.clone() if t.layout != torch.strided or t.is_nested else copy.deepcopy(t, memo) for t in plain
    ]
    return tuple(
        set_lazy_bits(new, like=old).requires_grad_(old.requires_grad)
        for new, old in zip(copies, tensors, strict=True)
    )

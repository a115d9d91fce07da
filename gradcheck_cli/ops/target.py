"""Builds a user's own op, with its inputs, for each dtype and seed."""

from __future__ import annotations

import copy
import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradcheck_cli.ops.drawing import InputsAhead
from gradcheck_cli.ops.flat_op import FlatFunction, FlatOp, SetupError
from gradcheck_cli.ops.flatten import flatten_call
from gradcheck_cli.ops.generators import seed_generators
from gradcheck_cli.ops.holders import placing
from gradcheck_cli.ops.importing import import_symbol, make_importable
from gradcheck_cli.ops.inputs import ArgumentMaker
from gradcheck_cli.ops.modules import cast_if_module, copy_of_module, initialize_lazy_modules
from gradcheck_cli.ops.reach import Reach
from gradcheck_cli.ops.signatures import is_function_class
from gradcheck_cli.ops.variations import in_sizes_of
from gradcheck_cli.plans.cases import Case, without_case
from gradcheck_cli.results.model import Params
from gradcheck_cli.spec.sources import Arguments, Symbol, TargetSource
from gradcheck_cli.torch_internals import set_lazy_bits

AnyFunction = Callable[..., Any]


class TargetFactory:
    def __init__(self, source: TargetSource) -> None:
        make_importable(source.import_roots)
        # What a file draws as it is imported, such as an instance's weights, is then alike in every worker.
        seed_generators(0, idle_gpus=True)
        self.source = source
        self._ahead = InputsAhead(source.arguments)
        self.target = _import_callable(source.target)
        self.factory = _import_callable(source.factory) if source.factory else None
        self.reference = _import_callable(source.reference) if source.reference else None

    def __call__(self, dtype: str, device: str, params: Params, seed: int) -> FlatOp:
        maker = ArgumentMaker(getattr(torch, dtype), torch.device(device), without_case(params))
        seed_generators(seed, idle_gpus=True)
        made = _call_factory(self.factory, maker) if self.factory else []
        args, kwargs = (
            maker.arguments(self.source.arguments) if self.factory else self._ahead.arguments(maker, seed)
        )
        case = Case.among(params)
        args, kwargs = in_sizes_of(case, (made + args, kwargs))
        constructor = self.source.constructor
        op = _instantiate(self.target, constructor, maker, case)
        reference = self.reference
        if reference is not None:
            reference = _instantiate(
                reference, constructor if isinstance(reference, type) else None, maker, case
            )
        for function in (op, reference):
            initialize_lazy_modules(function, args, kwargs)
        flat = flatten_call(op, args, kwargs, names=self.source.names, reference=reference)
        if made:
            flat = also_where_held(flat, Reach(op, reference))
        return dataclasses.replace(flat, tensors=_copies(flat.tensors))


def also_where_held(flat: FlatOp, reach: Reach) -> FlatOp:
    """Puts the probes' tensors wherever else the op finds a factory's own, such as in a global module.

    A Function may take parameters as arguments but read them through their module.
    """
    passed = {id(t): at for at, t in enumerate(flat.tensors) if flat.slots[at].argument is not None}
    if (substitute := reach.substitution(flat.tensors[at] for at in passed.values())) is None:
        return flat

    def wrapped(call: FlatFunction) -> FlatFunction:
        return placing(
            call, lambda tensors: substitute({key: tensors[at] for key, at in passed.items()}), reach.restore
        )

    through = flat.through
    return dataclasses.replace(
        flat,
        call=wrapped(flat.call),
        reference=flat.reference and wrapped(flat.reference),
        through=through and (lambda wrap: wrapped(through(wrap))),
    )


def _import_callable(symbol: Symbol) -> AnyFunction:
    found = import_symbol(symbol)
    function: AnyFunction = found.apply if is_function_class(found) else found
    if not callable(function):
        raise SetupError(f"{symbol} cannot be called: its type is {type(found).__name__}")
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
    try:
        inspect.signature(function, follow_wrapped=False).bind(*args, **kwargs)
    except TypeError as error:
        raise SetupError(f"{getattr(function, '__name__', function)}: {error}; {advice}") from None
    except ValueError:
        pass  # no signature to check: the call itself will tell


def _instantiate(
    target: AnyFunction, constructor: Arguments | None, maker: ArgumentMaker, case: Case | None
) -> AnyFunction:
    """Returns the thing to call, with any module in it fresh and in the trial's dtype and device."""
    if constructor is not None or isinstance(target, type):
        args, kwargs = in_sizes_of(case, maker.arguments(constructor or Arguments()))
        _require_fit(target, args, kwargs, "give its arguments as 'constructor: {name: value}'")
        op: AnyFunction = target(*args, **kwargs)
        if not callable(op):
            raise SetupError(f"'constructor' must build a module or function, but gave a {type(op).__name__}")
    else:
        op = copy_of_module(target)
    return cast_if_module(op, maker.dtype, maker.device)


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

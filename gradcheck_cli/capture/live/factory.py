"""Flattens a captured call: always its own inputs, in whichever dtype is asked for."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from gradcheck_cli.capture.live.describing import own_dtype
from gradcheck_cli.capture.live.hook import LiveCall
from gradcheck_cli.capture.live.torch_settings import TorchSettings
from gradcheck_cli.ops.flat_op import FlatFunction, FlatOp, SetupError, Slot, Wrapper
from gradcheck_cli.ops.flatten import UNLIKE_PARAMETERS, caller, with_slots
from gradcheck_cli.ops.generators import seed_generators
from gradcheck_cli.ops.holders import held_tensors, module_of, placing, with_stand_ins
from gradcheck_cli.ops.reach import Reach, leads_to
from gradcheck_cli.ops.signatures import positional_names
from gradcheck_cli.ops.sparse import DenseGradient
from gradcheck_cli.ops.tensors import copy_of, is_inexact
from gradcheck_cli.ops.variations import in_sizes_of
from gradcheck_cli.plans.cases import Case
from gradcheck_cli.plans.plan import SETTING_NAMES
from gradcheck_cli.results.model import FixSettings, Params
from gradcheck_cli.torch_internals import pytree


class CapturedFactory:
    """Makes FlatOps from a captured call, and puts the probes' tensors wherever it holds an input.

    torch's check shifts inputs in place, so a function may ignore its arguments and reach them by its
    closure. The probes' tensors stay until the next call or `reach.restore()`, since a backward may run the
    function again.
    """

    def __init__(self, call: LiveCall, settings: TorchSettings) -> None:
        self._call, self._settings, self._inputs = call, settings, call.tensors
        self._slot_of = slot_of = {id(tensor): slot for slot, tensor in enumerate(self._inputs)}
        # Containers are built anew for each call. Other objects get their stand-ins through `reach`.
        containers = {slot.argument for slot in call.nested}
        self._arguments = [
            with_slots(value, slot_of) if isinstance(value, Tensor) or at in containers else value
            for at, value in enumerate(call.arguments)
        ]
        self.reach = Reach(call.function, self._arguments, call.reference)
        names = positional_names(call.function, len(call.arguments))
        passed: dict[int, Slot] = {}
        for at, value in enumerate(call.arguments):
            if isinstance(value, Tensor):
                passed.setdefault(id(value), Slot(self.reach.parameter_names.get(id(value), names[at]), at))
        self._slots = (*passed.values(), *call.nested, *(Slot(name, None) for name in call.parameters))
        # What was computed from a parameter beforehand does not move with it, and so is a constant.
        self._detached = {
            id(tensor): tensor.detach() for tensor in self.reach.computed_from(call.parameters.values())
        }
        # gradcheck refuses the sparse gradient that such a module gives its dense weight on purpose.
        sparse = [module for module in self.reach.modules if vars(module).get("sparse") is True]
        weights = {id(weight) for module in sparse for weight in module.parameters(recurse=False)}
        self._densified = {slot_of[id(each)] for each in call.parameters.values() if id(each) in weights}
        self._uncast = {*slot_of, *map(id, call.idle)}
        self._has_lazy = any(map(is_lazy, self.reach.tensors.values()))
        self._graph_unchecked = True

    def __call__(self, dtype: str, device: str, params: Params, seed: int) -> FlatOp:
        if self._has_lazy:  # one call makes a lazy module's parameters, which can then be cast
            self._has_lazy = False
            seed_generators(0)
            self._caller(self._detached, self._arguments)(*map(copy_of, self._inputs))
        seed_generators(seed)
        case = Case.among(params)
        if dtype == own_dtype(self._call):
            return self._flat(self._detached, tuple(map(copy_of, self._inputs)), case)
        held = {
            key: _cast(tensor, dtype)
            for key, tensor in self.reach.tensors.items()
            if key not in self._uncast and is_inexact(tensor) and not is_lazy(tensor)
        }
        return self._flat(held, tuple(_cast(tensor, dtype) for tensor in self._inputs), case)

    def _flat(self, held: dict[int, Tensor], tensors: tuple[Tensor, ...], case: Case | None) -> FlatOp:
        passed = len(tensors) - len(self._call.parameters)
        resized, arguments = in_sizes_of(case, (tensors[:passed], self._arguments))
        through = functools.partial(self._caller, held, arguments)
        flat = FlatOp(through(), (*resized, *tensors[passed:]), self._slots, through=through)
        if (reference := self._call.reference) is None:
            return flat
        # A module of its own takes the op's parameters by name.
        slots = {name: passed + at for at, name in enumerate(self._call.parameters)}
        theirs = [h for h in held_tensors(module_of(reference)) if id(h.tensor) not in self._slot_of]
        if any(h.tensor.requires_grad and h.name not in slots for h in theirs):
            return replace(flat, notes=(UNLIKE_PARAMETERS,))
        places = [(h, slots[h.name]) for h in theirs if h.name in slots]
        return flat.with_reference(
            lambda wrap: with_stand_ins(through(lambda _: wrap(reference)), places, restore=True)
        )

    def _caller(
        self, held: dict[int, Tensor], arguments: list[Any], wrap: Wrapper = lambda fn: fn
    ) -> FlatFunction:
        """Returns the flat function. `held` replaces its other tensors, such as a module's weights, by id."""
        run = caller(self._call.function, arguments, {}, wrap)
        if substitute := self.reach.substitution([*self._inputs, *(self.reach.tensors[key] for key in held)]):
            run = placing(
                run, lambda own: substitute(held | dict(zip(self._slot_of, own, strict=True))), None
            )
        around = self._settings.around_call if self._settings.wraps_calls else nullcontext
        materialize = not self._call.options["check_undefined_grad"]

        def call(*tensors: Tensor) -> tuple[Tensor, ...]:
            self.reach.restore()
            if self._densified:
                pairs = enumerate(tensors)
                tensors = tuple(DenseGradient.apply(t) if at in self._densified else t for at, t in pairs)
            with around():
                outputs = run(*tensors)
            self._validate(outputs)
            if materialize:
                return tuple(_ZerosForUndefined.apply(y) if y.requires_grad else y for y in outputs)
            return outputs

        return call

    def _validate(self, outputs: Sequence[Tensor]) -> None:
        """Raises SetupError if the outputs still depend on one of the user's own input tensors."""
        if self._graph_unchecked:
            if (missed := leads_to(outputs, self._inputs)) is not None:
                slot = self._slots[self._slot_of[id(missed)]]
                raise SetupError(
                    f"the function reaches {slot.name} by a way that no probe can shift, such as a view made "
                    "beforehand; compute it from the argument inside the function"
                )
            self._graph_unchecked = not any(output.grad_fn for output in outputs)

    def run_own_check(self, settings: FixSettings | None) -> None:
        """Makes the user's check with all its options, on copies. Raises what torch's check raises."""
        options = dict(self._call.options)
        dtype = settings.dtype if settings else own_dtype(self._call)
        if settings:
            options |= {name: getattr(settings, name) for name in (*SETTING_NAMES, "masked")}
        if options.get("grad_outputs") is not None:
            copy = copy_of if dtype == own_dtype(self._call) else lambda tensor: _cast(tensor, dtype)
            options["grad_outputs"] = pytree().tree_map_only(Tensor, copy, options["grad_outputs"])
        flat = self(dtype, "", {}, 0)
        pairs = zip(flat.tensors, flat.slots, strict=True)  # torch's check passes over nested tensors
        tensors = tuple(tensor.detach() if slot in self._call.nested else tensor for tensor, slot in pairs)
        LiveCall(self._call.stock_check, flat.call, tensors, options).run_stock(raise_exception=True)


def _cast(tensor: Tensor, dtype: str) -> Tensor:
    if not is_inexact(tensor) or tensor.is_mkldnn:  # which has no float64
        return copy_of(tensor)
    real = getattr(torch, dtype).to_real()
    wanted = real.to_complex() if tensor.is_complex() else real
    cast = tensor.detach().to(wanted)
    return (cast.clone() if cast.is_nested else copy_of(cast)).requires_grad_(tensor.requires_grad)


class _ZerosForUndefined(torch.autograd.Function):
    """Turns an undefined cotangent into zeros, for a user who turned that check off."""

    generate_vmap_rule = True

    @staticmethod
    def forward(output: Tensor) -> Tensor:
        return output.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> Tensor:
        return cotangent

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor) -> Tensor:
        return tangent

"""Flattens a captured call: always its own inputs, in whichever dtype is asked for."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from gradcheck_cli.capture.live.describing import own_dtype
from gradcheck_cli.capture.live.hook import LiveCall
from gradcheck_cli.capture.live.torch_settings import TorchSettings
from gradcheck_cli.ops.flat_op import FlatFunction, FlatOp, SetupError, Slot, Wrapper
from gradcheck_cli.ops.flatten import UNLIKE_PARAMETERS, Inputs, caller, with_slots
from gradcheck_cli.ops.generators import seed_generators
from gradcheck_cli.ops.holders import module_tensors
from gradcheck_cli.ops.reach import Reach, led_to
from gradcheck_cli.ops.signatures import positional_names
from gradcheck_cli.ops.sparse import DenseGradient
from gradcheck_cli.ops.tensors import copies_of, copy_of, is_inexact
from gradcheck_cli.ops.variations import in_sizes_of
from gradcheck_cli.plans.cases import Case
from gradcheck_cli.plans.plan import SETTING_NAMES
from gradcheck_cli.results.model import FixSettings, Params
from gradcheck_cli.torch_internals import pytree

INHERITED: list[tuple[LiveCall, TorchSettings]] = []  # filled in a snapshot alone


class CapturedFactory:
    """Makes FlatOps from a captured call, and puts the probes' tensors wherever it holds an input.

    torch's check shifts inputs in place, so a function may ignore its arguments and reach them by its
    closure. The probes' tensors stay until the next call or `reach.restore()`, since a backward may run the
    function again.
    """

    def __init__(self, call: LiveCall, settings: TorchSettings) -> None:
        self.call, self._settings = call, settings
        positions = {id(tensor): at for at, tensor in enumerate(call.tensors)}
        # Containers are built anew for each call. Other objects get their stand-ins through `reach`.
        self._arguments = [with_slots(value, positions) for value in call.arguments]
        self.reach = Reach(call.function, self._arguments, call.reference)
        names = positional_names(call.function, len(call.arguments))
        passed = (
            (Slot(self.reach.parameter_names.get(id(value), names[at]), at), value)
            for at, value in enumerate(call.arguments)
            if isinstance(value, Tensor)
        )
        parameters = ((Slot(name, None), tensor) for name, tensor in call.parameters.items())
        self._inputs = Inputs([*passed, *call.nested.items(), *parameters])
        # A reference that is a module of its own takes the op's parameters by name.
        theirs = {name: t for name, t in module_tensors(call.reference).items() if id(t) not in positions}
        self._positions = positions | self._inputs.lent(call.parameters, theirs)
        self._reference_fits = all(name in call.parameters for name, t in theirs.items() if t.requires_grad)
        # What was computed from a parameter beforehand does not move with it, and so is a constant.
        self._detached = {
            id(tensor): tensor.detach() for tensor in self.reach.computed_from(call.parameters.values())
        }
        # gradcheck refuses the sparse gradient that such a module gives its dense weight on purpose.
        sparse = [module for module in self.reach.modules if vars(module).get("sparse") is True]
        weights = {id(weight) for module in sparse for weight in module.parameters(recurse=False)}
        self._densified = {positions[id(each)] for each in call.parameters.values() if id(each) in weights}
        self._uncast = {*positions, *map(id, call.idle)}
        self._has_lazy = any(map(is_lazy, self.reach.tensors.values()))
        self._graph_unchecked = True

    def __call__(self, dtype: str, device: str, params: Params, seed: int) -> FlatOp:
        if self._has_lazy:  # one call makes a lazy module's parameters, which can then be cast
            self._has_lazy = False
            flat = self(own_dtype(self.call), device, {}, 0)
            flat.call(*flat.tensors)
        seed_generators(seed)
        case = Case.among(params)
        if dtype == own_dtype(self.call):
            return self._flat(copies_of(self._inputs.tensors), self._detached, case)
        constants = {
            key: _cast(tensor, dtype)
            for key, tensor in self.reach.tensors.items()
            if key not in self._uncast and is_inexact(tensor) and not is_lazy(tensor)
        }
        return self._flat([_cast(tensor, dtype) for tensor in self._inputs.tensors], constants, case)

    def _flat(self, tensors: list[Tensor], constants: Mapping[int, Tensor], case: Case | None) -> FlatOp:
        """Returns the op at these inputs. `constants` replaces its other tensors, such as weights, by id."""
        inputs, reference = self._inputs, self.call.reference
        passed = sum(slot.argument is not None for slot in inputs.slots)
        resized, arguments = in_sizes_of(case, (tensors[:passed], self._arguments))

        def through(wrap: Wrapper) -> FlatFunction:
            call = caller(self.call.function, arguments, {}, wrap)
            placed = self.reach.around(call, self._positions, restore=False, constants=constants)
            return self._as_checked(placed)

        flat = FlatOp(through(lambda op: op), (*resized, *tensors[passed:]), inputs.slots, through=through)
        if reference is None:
            return flat
        if not self._reference_fits:
            return replace(flat, notes=(UNLIKE_PARAMETERS,))
        return flat.with_reference(lambda wrap: through(lambda _: wrap(reference)))

    def _as_checked(self, run: FlatFunction) -> FlatFunction:
        """Returns the flat function under the user's settings and the options of their check."""
        takes_undefined = self.call.options["check_undefined_grad"]

        def call(*tensors: Tensor) -> tuple[Tensor, ...]:
            self.reach.restore()
            given = [DenseGradient.apply(t) if at in self._densified else t for at, t in enumerate(tensors)]
            with self._settings.around_call():
                outputs = run(*given)
            self._validate(outputs)
            if takes_undefined:
                return outputs
            return tuple(_ZerosForUndefined.apply(y) if y.requires_grad else y for y in outputs)

        return call

    def _validate(self, outputs: Sequence[Tensor]) -> None:
        """Raises SetupError if the outputs still depend on one of the user's own input tensors."""
        if self._graph_unchecked:
            if missed := led_to(outputs, self._inputs.tensors):
                slot = self._inputs.slots[self._inputs.positions[id(missed[0])]]
                raise SetupError(
                    f"the function reaches {slot.name} by a way that no probe can shift, such as a view made "
                    "beforehand; compute it from the argument inside the function"
                )
            self._graph_unchecked = not any(output.grad_fn for output in outputs)

    def run_own_check(self, settings: FixSettings | None) -> None:
        """Makes the user's check with all its options, on copies. Raises what torch's check raises."""
        options = dict(self.call.options)
        dtype = settings.dtype if settings else own_dtype(self.call)
        if settings:
            options |= {name: getattr(settings, name) for name in (*SETTING_NAMES, "masked")}
        if options.get("grad_outputs") is not None:
            copy = copy_of if dtype == own_dtype(self.call) else lambda tensor: _cast(tensor, dtype)
            options["grad_outputs"] = pytree().tree_map_only(Tensor, copy, options["grad_outputs"])
        flat = self(dtype, "", {}, 0)
        pairs = zip(flat.tensors, flat.slots, strict=True)  # torch's check passes over nested tensors
        tensors = tuple(tensor.detach() if slot in self.call.nested else tensor for tensor, slot in pairs)
        LiveCall(self.call.stock_check, flat.call, tensors, options).run_stock(raise_exception=True)


def inherited() -> CapturedFactory:
    """Returns a factory for the call that this process has from the snapshot which it was forked from."""
    call, settings = INHERITED[-1]
    settings.adopt()  # torch keeps some settings for each thread
    return CapturedFactory(call, settings)


def _cast(tensor: Tensor, dtype: str) -> Tensor:
    """Returns a new leaf at this dtype's precision. A complex tensor stays complex, and a real one real."""
    if not is_inexact(tensor) or tensor.is_mkldnn:  # which has no float64
        return copy_of(tensor)
    real = getattr(torch, dtype).to_real()
    wanted = real.to_complex() if tensor.is_complex() else real
    return copy_of(tensor.detach().to(wanted)).requires_grad_(tensor.requires_grad)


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

"""Chooses what to check beside a call's own inputs: nested tensors, and the parameters that it reaches."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor
from torch.nn import Module
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from gradcheck_cli.capture.live.hook import LiveCall
from gradcheck_cli.ops.flat_op import Slot
from gradcheck_cli.ops.flatten import tensors_of
from gradcheck_cli.ops.holders import tensors_within
from gradcheck_cli.ops.reach import Reach, led_to
from gradcheck_cli.ops.signatures import positional_names
from gradcheck_cli.results.model import Obligation, Status
from gradcheck_cli.results.phrases import listed
from gradcheck_cli.torch_internals import is_under_no_grad

# Gets the call, and the tensors that stand in for those it was given.
Job = Callable[[Callable[[], Any], list[Tensor]], Any]
# Does a job where that is safe. Returns what the job did, or None if the call failed.
DoJob = Callable[[LiveCall, Job, list[Tensor]], Any]

_MOST_NAMED = 6  # keeps the list to a line or two


def trainable(call: LiveCall, reach: Reach) -> dict[str, Tensor]:
    """Returns the reached parameters that require grad and are not inputs, each under a name of its own."""
    return _named(_by_module(call, reach))


def nested_tensors(call: LiveCall) -> dict[Slot, Tensor]:
    """Returns the tensors inside the arguments that require grad, other than modules' parameters."""
    taken = {*map(id, call.arguments), *Reach(call.constants).parameter_names}
    found = {}
    for at, name in enumerate(positional_names(call.function, len(call.arguments))):
        for path, tensor in tensors_within(call.arguments[at], name):
            if tensor.requires_grad and id(tensor) not in taken:
                taken.add(id(tensor))
                found[Slot(path, at)] = tensor
    return found


def left_out(why: str, names: Iterable[str], status: Status = Status.NOT_APPLICABLE) -> list[Obligation]:
    """Returns the obligation for parameters that were not checked, if there are any."""
    found = list(names)
    return [Obligation(f"the gradient of {listed(found, _MOST_NAMED)}", status, why)] if found else []


def with_parameters(call: LiveCall, do: DoJob) -> tuple[LiveCall, list[Obligation]]:
    """Returns the call with the parameters that it uses as further inputs, and those that it leaves out."""
    reach = Reach(call.function, call.constants)
    groups = _by_module(call, reach)
    lazy = [name for name, tensor in _named(groups).items() if is_lazy(tensor)]
    unchecked = left_out("its lazy module has yet to be called", lazy)
    ready = {name: tensor for name, tensor in _named(groups).items() if name not in lazy}
    if not ready:
        return call, unchecked
    computed = reach.computed_from(ready.values())
    watched = [*ready.values(), *computed]
    seen = do(replace(call, parameters=ready), _FindUses(tuple(ready.values())), watched)
    used, fixed = ({id(watched[index]) for index in part} for part in seen or (range(len(ready)), ()))

    idle = [own for _, own in groups if (used | fixed).isdisjoint(map(id, own.values()))]
    # Named without the idle modules, which could only make the names longer.
    named = _named([group for group in groups if not any(group[1] is own for own in idle)])
    checked = {name: tensor for name, tensor in named.items() if id(tensor) in used - fixed}
    sources = set(map(id, led_to((tensor for tensor in computed if id(tensor) in used), ready.values())))
    unused = {id(tensor) for tensor in ready.values()} - used - fixed - sources

    def names(keys: set[int]) -> list[str]:
        return [name for name, tensor in ready.items() if id(tensor) in keys]

    unchecked += [
        *left_out("the function holds it where it cannot be replaced", names(fixed), Status.FAILED),
        *left_out("the call does not use it, or only under no_grad", names(unused)),
        *left_out("what was computed from it before the call counts as a constant", names(sources)),
    ]
    return replace(call, parameters=checked, idle=tuple(t for own in idle for t in own.values())), unchecked


def _by_module(call: LiveCall, reach: Reach) -> list[tuple[Module, dict[str, Tensor]]]:
    """Returns each outermost module with its trainable parameters. A shared one goes to the first."""
    inner = {id(child) for module in reach.modules for child in module.children()}
    taken = set(map(id, call.tensors))
    groups = []
    for module in reach.modules:
        parameters = () if id(module) in inner else module.named_parameters()
        own: dict[str, Tensor] = {n: p for n, p in parameters if p.requires_grad and id(p) not in taken}
        taken.update(map(id, own.values()))
        if own:
            groups.append((module, own))
    return groups


def _named(groups: Sequence[tuple[Module, dict[str, Tensor]]]) -> dict[str, Tensor]:
    """Returns all the parameters. Where two modules use one name, their classes tell them apart."""
    named = {name: tensor for _, own in groups for name, tensor in own.items()}
    if len(named) == sum(len(own) for _, own in groups):
        return named
    named, met = {}, Counter[str]()
    for module, own in groups:
        kind = type(module).__name__
        met[kind] += 1
        prefix = kind if met[kind] == 1 else f"{kind}#{met[kind]}"
        named |= {f"{prefix}.{name}": tensor for name, tensor in own.items()}
    return named


class _Reads(TorchFunctionMode):
    """Collects the tensors that are passed to torch, by id."""

    def __init__(self) -> None:
        self.tensors: dict[int, Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.add(tensors_of([args, kwargs]))
        return func(*args, **kwargs or {})

    def add(self, tensors: Iterable[Tensor]) -> None:
        if not is_under_no_grad():  # as a teacher's are, which is its author's choice
            self.tensors.update((id(tensor), tensor) for tensor in tensors)


@dataclass(frozen=True)
class _FindUses:
    """A job that gives the positions of the stand-ins that the call uses, and of the originals.

    The graph alone would miss a parameter that is wrongly cut off from it.
    """

    originals: tuple[Tensor, ...]  # a Reach does not look into our classes, so nothing stands in for these

    def __call__(self, call: Callable[[], Any], stand_ins: list[Tensor]) -> tuple[list[int], ...]:
        reads = _Reads()
        with register_module_forward_pre_hook(lambda module, _: reads.add(module.parameters(False))), reads:
            outputs = tensors_of(call())
        reads.add([*outputs, *led_to(outputs, (*stand_ins, *self.originals))])
        return tuple(
            [index for index, tensor in enumerate(tensors) if id(tensor) in reads.tensors]
            for tensors in (stand_ins, self.originals)
        )

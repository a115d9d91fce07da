"""Chooses what to check beside a call's own inputs: nested tensors, and the parameters that it reaches."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy

from gradcheck_cli.capture.live.hook import LiveCall
from gradcheck_cli.ops.flat_op import Slot
from gradcheck_cli.ops.holders import tensors_within
from gradcheck_cli.ops.reach import Reach, led_to
from gradcheck_cli.ops.signatures import positional_names
from gradcheck_cli.results.model import Obligation, Status
from gradcheck_cli.results.phrases import listed

_MOST_NAMED = 6  # keeps the list to a line or two


def trainable(call: LiveCall, reach: Reach) -> dict[str, Tensor]:
    """Returns the reached parameters that require grad and are not inputs, each under a name of its own."""
    return _named(_by_module(call, reach))


def with_nested(call: LiveCall) -> LiveCall:
    """Returns the call with the tensors inside its arguments that require grad, parameters aside."""
    taken = {*map(id, call.arguments), *Reach(call.constants).parameter_names}
    found = {}
    for at, name in enumerate(positional_names(call.function, len(call.arguments))):
        for path, tensor in tensors_within(call.arguments[at], name):
            if tensor.requires_grad and id(tensor) not in taken:
                taken.add(id(tensor))
                found[Slot(path, at)] = tensor
    return replace(call, nested=found)


def left_out(why: str, names: Iterable[str], status: Status = Status.NOT_APPLICABLE) -> list[Obligation]:
    """Returns the obligation for parameters that were not checked, if there are any."""
    found = list(names)
    return [Obligation(f"the gradient of {listed(found, _MOST_NAMED)}", status, why)] if found else []


def with_parameters(
    call: LiveCall, find_uses: Callable[[LiveCall], Sequence[Iterable[str]] | None]
) -> tuple[LiveCall, list[Obligation]]:
    """Returns the call with the parameters that it uses as further inputs, and those that it leaves out.

    `find_uses` gives the reply to the request FindUses, or None if the call failed.
    """
    reach = Reach(call.function, call.constants)
    groups = _by_module(call, reach)
    lazy = [name for name, tensor in _named(groups).items() if is_lazy(tensor)]
    unchecked = left_out("its lazy module has yet to be called", lazy)
    ready = {name: tensor for name, tensor in _named(groups).items() if name not in lazy}
    if not ready:
        return call, unchecked
    computed = reach.computed_from(ready.values())
    watched = ready | {f"computed {at}": tensor for at, tensor in enumerate(computed)}
    uses = find_uses(replace(call, parameters=watched)) or (ready, ())
    used, fixed = ({id(watched[name]) for name in names} for names in uses)
    read = used | fixed

    idle = [own for _, own in groups if read.isdisjoint(map(id, own.values()))]
    # Named without the idle modules, which could only make the names longer.
    named = _named([group for group in groups if not any(group[1] is own for own in idle)])
    checked = {name: tensor for name, tensor in named.items() if id(tensor) in used - fixed}
    sources = set(map(id, led_to((tensor for tensor in computed if id(tensor) in read), ready.values())))
    unused = {id(tensor) for tensor in ready.values()} - read - sources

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

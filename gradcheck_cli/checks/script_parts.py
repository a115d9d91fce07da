"""An op as a function of named tensors, and the calls that every experiment makes.

Each script_parts.py is copied into scripts as source, and never imported by the tool. An experiment prints
what it measures, and returns what it saw of the finding, or None if it saw nothing.
"""

from __future__ import annotations

import faulthandler
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from gradcheck_cli.numerics.closeness import difference_between
from gradcheck_cli.ops.flatten import tensors_of
from gradcheck_cli.ops.generators import Pins
from gradcheck_cli.ops.holders import held_tensors, module_of
from gradcheck_cli.ops.modules import initialize_lazy_modules
from gradcheck_cli.ops.shield import shielded
from gradcheck_cli.ops.sparse import StandIns
from gradcheck_cli.ops.tensors import copy_of, is_inexact, signed_like
from gradcheck_cli.ops.under_test import draw_cotangents, pull_back
from gradcheck_cli.torch_internals import pytree

Named = dict[str, Tensor]


class Case(NamedTuple):
    call: Callable[[Named], Sequence[Tensor]]  # takes a stand-in for each of `tensors`
    tensors: Named
    op: Any = None  # as the user wrote it; `call` then takes another in its place
    stand_ins: Any = None  # for its sparse tensors

    def copies(self) -> Named:
        return {name: copy_of(tensor) for name, tensor in self.tensors.items()}


def case_of(op: Any, names: Sequence[str], args: Sequence[Any], kwargs: dict[str, Any]) -> Case:
    """Returns op(*args, **kwargs) as a function of every tensor in the call, a module's own included."""
    initialize_lazy_modules(op, args, kwargs)
    found, held = [], []
    for name, argument in [*zip(names, args, strict=True), *kwargs.items()]:
        for path, leaf in pytree().tree_flatten_with_path(argument)[0]:
            label, inside = name + pytree().keystr(path), list(held_tensors(leaf))
            found += [(label, leaf), *((f"{label}.{place.name}", place.tensor) for place in inside)]
            held += inside
    own = list(held_tensors(module_of(op)))
    labels: dict[int, tuple[str, Tensor]] = {}
    for label, value in found + [(place.name, place.tensor) for place in own]:
        if isinstance(value, Tensor):
            labels.setdefault(id(value), (label, value))
    places = [(place, labels[id(place.tensor)][0]) for place in held + own]

    def call(tensors: Named, op: Any = op) -> Sequence[Tensor]:
        for place, label in places:
            place.store[place.key] = tensors[label]
        given = pytree().tree_map_only(Tensor, lambda tensor: tensors[labels[id(tensor)][0]], (args, kwargs))
        return tensors_of(op(*given[0], **given[1]))

    return Case(call, dict(labels.values()), op)


def made_dense(case: Case) -> Case:
    """Returns the op with dense stand-ins for its sparse inputs and outputs."""
    stand_ins = StandIns(list(case.tensors.values()))
    names = [stand_ins.name(at, name) for at, name in enumerate(case.tensors)]
    flat = stand_ins.around(lambda *tensors: tuple(case.call(dict(zip(case.tensors, tensors, strict=True)))))
    tensors = dict(zip(names, stand_ins.tensors, strict=True))
    return Case(lambda given, **_: flat(*(given[name] for name in names)), tensors, case.op, stand_ins)


def pinned(case: Case, seed: int) -> Case:
    """Returns the op with its random number generators reset before each call."""
    pins = Pins(lambda: case.call(case.copies()), seed)

    def call(tensors: Named) -> Sequence[Tensor]:
        with pins.held():
            return case.call(tensors)

    return Case(call, case.tensors)


def on_copies(case: Case) -> Case:
    """Returns an op that works in place, with fresh copies for each forward and backward."""
    flat = shielded(lambda *tensors: tuple(case.call(dict(zip(case.tensors, tensors, strict=True)))))
    return Case(lambda tensors: flat(*(tensors[name] for name in case.tensors)), case.tensors)


def second_order(case: Case, seed: int) -> Case:
    """Returns the op's backward as an op of its own, which is what gradgradcheck checks."""
    checked = [name for name, tensor in case.tensors.items() if tensor.requires_grad]
    tracked = {at: output for at, output in enumerate(case.call(case.copies())) if output.requires_grad}
    names = ["grad_output" if len(tracked) == 1 else f"grad_output {at}" for at in tracked]

    def call(tensors: Named) -> Sequence[Tensor]:
        thawed = {n: tensors[n].detach().requires_grad_() for n in checked if not tensors[n].requires_grad}
        tensors = tensors | thawed
        outputs = case.call(tensors)
        inputs, cotangents = [tensors[name] for name in checked], [tensors[name] for name in names]
        gradients = pull_back([outputs[at] for at in tracked], inputs, cotangents, create_graph=True)
        # A gradient that autograd takes for a constant is checked too.
        return [g if g.requires_grad else g.detach().requires_grad_() for g in gradients]

    cotangents = draw_cotangents(list(tracked.values()), seed)
    return Case(call, case.tensors | dict(zip(names, cotangents, strict=True)))


def differentiable(outputs: Sequence[Tensor]) -> list[int]:
    tracked = [at for at, output in enumerate(outputs) if output.requires_grad]
    return tracked or [at for at, output in enumerate(outputs) if is_inexact(output)]


def backward(outputs: Sequence[Tensor], tensors: Named, cotangents: Sequence[Tensor]) -> Named:
    wanted = {name: tensor for name, tensor in tensors.items() if tensor.requires_grad}
    gradients = pull_back(outputs, list(wanted.values()), cotangents, retain_graph=True)
    return {f"gradient of {name}": g.detach().clone() for name, g in zip(wanted, gradients, strict=True)}


def forward(case: Case, tensors: Named) -> list[Tensor]:
    outputs = case.call(tensors)
    return [outputs[at] for at in differentiable(outputs)]


def run(case: Case, tensors: Named | None = None, change: Callable[[Tensor], Tensor] = copy_of) -> Named:
    """Returns the outputs and gradients of one call. Its cotangents are dense, and pass through `change`."""
    tensors = tensors or case.copies()
    outputs = forward(case, tensors)
    values = {f"output {at}": output.detach().clone() for at, output in enumerate(outputs)}
    return values | backward(outputs, tensors, [change(u) for u in signed_like(outputs, 0)])


def difference(first: Named, second: Named) -> tuple[float, str]:
    """Returns the largest relative difference between two calls' results, and that result's name."""
    sizes = [
        (difference_between(a, b).relative, name)
        for name, a in first.items()
        if (b := second.get(name)) is not None
    ]
    return max(sizes, default=(0.0, "result"))


def conclude(experiment: Callable[[], str | None]) -> None:
    faulthandler.enable()
    seen = experiment()
    print(f"Reproduced: {seen}" if seen else "Not reproduced.")
    sys.exit(1 if seen else 0)

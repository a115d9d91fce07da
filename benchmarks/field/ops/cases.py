"""An op of a released package, and the faults that are planted in its backward."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch.autograd.function import BackwardCFunction


@dataclass(frozen=True)
class Case:
    package: str
    call: Callable
    draw: Callable
    """Makes the arguments, of which every floating one is checked."""
    dtype: str = "float64"
    defect: str | None = None
    """What is wrong with it, or None for a correct op."""
    allow: str | None = None
    """The rule that it breaks on purpose, which a user would declare."""
    planted: bool = False

    def inputs(self, dtype=None, device="cpu"):
        dtype = dtype or getattr(torch, self.dtype)
        drawn = [tensor.to(device) for tensor in self.draw()]
        return tuple(t.to(dtype).requires_grad_() if t.is_floating_point() else t for t in drawn)

    def arguments(self):
        """The function and the inputs of a call of gradcheck."""
        torch.manual_seed(0)
        return self.call, self.inputs()


def normal(*shapes):
    return lambda: [torch.randn(shape, dtype=torch.float64) for shape in shapes]


def without_last_row(gradient):
    keep = torch.ones(gradient.shape[:-1] if gradient.dim() > 1 else gradient.shape, dtype=gradient.dtype)
    keep.view(-1)[-1] = 0
    return gradient * (keep[..., None] if gradient.dim() > 1 else keep)


# Which of the backward's gradients each fault changes, and how.
FAULTS = {
    "scale": (0, lambda gradient: 1.02 * gradient),
    "sign": (-1, torch.neg),
    "row": (0, without_last_row),
    "dropped": (-1, lambda gradient: None),
}


def hand_written_node(outputs):
    """The autograd Function nearest to the outputs, or None if they have no graph."""
    queue = [output.grad_fn for output in (outputs if isinstance(outputs, tuple) else [outputs])]
    for node in queue:
        if isinstance(node, BackwardCFunction):
            return node
        if node is not None:
            queue += [following for following, _ in node.next_functions if following not in queue]
    return None


@dataclass(frozen=True)
class Planted:
    """An op whose hand-written backward has one gradient changed as it returns. The package is untouched."""

    call: Callable
    fault: str

    def __call__(self, *inputs):
        outputs = self.call(*inputs)
        if node := hand_written_node(outputs):
            node.register_hook(self.spoil)
        return outputs

    def spoil(self, gradients, cotangents):
        which, change = FAULTS[self.fault]
        given = [at for at, gradient in enumerate(gradients) if gradient is not None]
        return tuple(change(g) if given and at == given[which] else g for at, g in enumerate(gradients))


def cases_of(round_name):
    """A round's ops by name, each correct one followed by its faulty copies. A surrogate gets none."""
    cases = {}
    for case in importlib.import_module(round_name).OPS:
        name = case.call.__name__
        cases[name] = case
        for fault in () if case.defect or case.allow == "surrogate" else FAULTS:
            cases[f"{name}_{fault}"] = replace(
                case, call=Planted(case.call, fault), defect=fault, planted=True
            )
    return cases

"""The function under test. The second order is the first order of the op's own backward."""

from __future__ import annotations

import sys
from collections.abc import Collection, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.autograd.graph import Node

from gradcheck_cli.isolation.messages import spoils_process
from gradcheck_cli.isolation.pulse import Pulse
from gradcheck_cli.ops.flat_op import FlatFunction, FlatOp, Slot
from gradcheck_cli.ops.tensors import copies_of, is_inexact
from gradcheck_cli.torch_internals import COMPILER


class OpUnderTest:
    """A flat op with a backward. It tells the pulse which of the two is running."""

    def __init__(self, flat: FlatOp, pulse: Pulse, first: OpUnderTest | None = None) -> None:
        """`first` is the op whose backward this one is, at the second order."""
        self.flat = flat
        self.pulse = pulse
        self.first = first
        self.checked = [index for index, tensor in enumerate(flat.tensors) if tensor.requires_grad]

    def fresh_tensors(self) -> list[Tensor]:
        return copies_of(self.flat.tensors)

    def forward(self, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Returns the op's outputs. An exception leaves the pulse at the stage that raised it."""
        self.pulse.enter("forward")
        outputs = self.flat.call(*tensors)
        self.pulse.enter("probe")
        return outputs

    def backward(
        self,
        outputs: Sequence[Tensor],
        inputs: Sequence[Tensor],
        cotangents: Sequence[Tensor],
        *,
        again: bool = False,
    ) -> list[Tensor]:
        """Returns a dense gradient for each input, as `pull_back` does. `again` keeps the graph."""
        self.pulse.enter("backward")
        gradients = pull_back(outputs, inputs, cotangents, retain_graph=again)
        self.pulse.enter("probe")
        return gradients

    def carry_on_after(self, error: Exception) -> None:
        """Lets an exception from the op pass, unless it has left the process unusable."""
        if spoils_process(type(error).__name__, str(error)):
            raise error
        self.pulse.enter("probe")

    def differentiable(self, outputs: Sequence[Tensor]) -> list[int]:
        """Returns the positions of the outputs to check.

        An op may mark some outputs as constants. If it leaves none to check, or is itself a backward, then
        all floating outputs count, and a missing derivative counts as zero.
        """
        tracked = [index for index, output in enumerate(outputs) if output.requires_grad]
        if tracked and self.first is None:
            return tracked
        return [index for index, output in enumerate(outputs) if is_inexact(output)]


def pull_back(
    outputs: Sequence[Tensor],
    inputs: Sequence[Tensor],
    cotangents: Sequence[Tensor],
    *,
    retain_graph: bool = False,
    create_graph: bool = False,
) -> list[Tensor]:
    """Returns the vector-Jacobian product for each input: dense, and zero where autograd gives none."""
    tracked = [index for index, output in enumerate(outputs) if output.requires_grad]
    gradients: Sequence[Tensor | None] = [None] * len(inputs)
    if tracked:
        gradients = torch.autograd.grad(
            [outputs[index] for index in tracked],
            inputs,
            [cotangents[index] for index in tracked],
            # A compiled backward that once frees its buffers can never keep them, as stock needs it to.
            retain_graph=retain_graph or create_graph or COMPILER in sys.modules,
            create_graph=create_graph,
            allow_unused=True,
        )
    dense = (each if each is None or each.layout == torch.strided else each.to_dense() for each in gradients)
    return [torch.zeros_like(x) if each is None else each for x, each in zip(inputs, dense, strict=True)]


def graph_nodes(outputs: Sequence[Tensor]) -> Collection[Node]:
    """Returns each node once, in an order that is the same for every graph of the same shape."""
    pending = [output.grad_fn for output in outputs]
    seen: dict[Node, None] = {}
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen[node] = None
            pending += [following for following, _ in node.next_functions]
    return seen.keys()


def second_order(first: OpUnderTest, seed: int) -> OpUnderTest:
    """Returns the op's backward as an op from inputs and cotangents to gradients."""
    flat = first.flat
    outputs = first.forward(first.fresh_tensors())
    tracked = [index for index, output in enumerate(outputs) if output.requires_grad]
    cotangents = draw_cotangents([outputs[index] for index in tracked], seed)
    count = len(flat.tensors)

    def gradients(call: FlatFunction, *tensors: Tensor) -> tuple[Tensor, ...]:
        # A frozen input must still yield its first-order gradient.
        own = [
            tensor.detach().requires_grad_()
            if index in first.checked and not tensor.requires_grad
            else tensor
            for index, tensor in enumerate(tensors[:count])
        ]
        results = call(*own)
        first.pulse.enter("backward")
        inputs = [own[index] for index in first.checked]
        return tuple(
            pull_back([results[index] for index in tracked], inputs, tensors[count:], create_graph=True)
        )

    names = ["grad_output"] if len(tracked) == 1 else [f"grad_output {index}" for index in tracked]
    extended = FlatOp(
        partial(gradients, flat.call),
        (*flat.tensors, *cotangents),
        (*flat.slots, *(Slot(name, None) for name in names)),
        flat.reference and partial(gradients, flat.reference),
        flat.notes,
        stand_ins=flat.stand_ins,
    )
    return OpUnderTest(extended, first.pulse, first)


def draw_cotangents(outputs: Sequence[Tensor], seed: int) -> list[Tensor]:
    """Returns cotangents uniform in (-1, 1), as gradgradcheck draws them, but fixed by the seed."""
    generator = torch.Generator().manual_seed((seed + 0x5EED) % 2**63)
    cotangents = []
    for output in outputs:
        pairs = torch.rand((*output.shape, 2), generator=generator, dtype=torch.float64) * 2 - 1
        values = torch.view_as_complex(pairs) if output.is_complex() else pairs[..., 0].contiguous()
        cotangents.append(values.to(output.device, output.dtype).requires_grad_())
    return cotangents

"""Checkpointing and saved-tensor hooks, under which a backward gets other tensors than its forward saved."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from gradcheck_cli.checks.modes.ways.base import ResultPair, Subject, Way, with_replaced
from gradcheck_cli.ops.tensors import copy_of
from gradcheck_cli.ops.under_test import graph_nodes, pull_back
from gradcheck_cli.torch_internals.modes import leaf_of


def checkpoint_ways(subject: Subject) -> Iterator[Way]:
    yield Way("hooks", "saved-tensor hooks copy what the op saves", partial(_with_hooks, subject))
    for name, reentrant in (("non-reentrant", False), ("reentrant", True)):
        when = f"the op is checkpointed with use_reentrant={reentrant}"
        yield Way(name, when, partial(_checkpointed, subject, reentrant))


def _with_hooks(subject: Subject) -> ResultPair:
    def call(*tensors: Tensor) -> Sequence[Tensor]:
        with torch.autograd.graph.saved_tensors_hooks(
            lambda saved: copy_of(saved.detach()), lambda copy: copy
        ):
            return subject.call(*tensors)

    return subject.pair(subject.run(subject.pinning(call), subject.tensors, subject.cotangents))


def _checkpointed(subject: Subject, reentrant: bool) -> ResultPair | None:
    if not any(result.requires_grad for result in subject.results):
        return None

    def call(*tensors: Tensor) -> Sequence[Tensor]:
        # Buffers are no arguments of a checkpointed module, and may change in its forward.
        def region(*checked: Tensor) -> Sequence[Tensor]:
            return subject.call(*with_replaced(tensors, subject.checked, checked))

        checked = [tensors[index] for index in subject.checked]
        # Its decorator only hides it from the compiler, and takes a second to import that.
        outputs: Sequence[Tensor] = inspect.unwrap(checkpoint)(region, *checked, use_reentrant=reentrant)
        return outputs

    pull = partial(_accumulated, subject) if reentrant else pull_back
    return subject.pair(subject.run(subject.pinning(call), subject.tensors, subject.cotangents, pull=pull))


def _accumulated(
    subject: Subject, outputs: Sequence[Tensor], inputs: Sequence[Tensor], cotangents: Sequence[Tensor]
) -> list[Tensor]:
    """Returns gradients from .backward(), which a reentrant checkpoint needs. Other leaves keep their own."""
    others = [leaf for leaf in map(leaf_of, graph_nodes(subject.results)) if leaf is not None]
    before = [leaf.grad for leaf in others]
    try:
        for leaf in others:
            leaf.grad = None
        torch.autograd.backward(list(outputs), list(cotangents))
    finally:
        for leaf, gradient in zip(others, before, strict=True):
            leaf.grad = gradient
    return [torch.zeros_like(tensor) if tensor.grad is None else tensor.grad.to_dense() for tensor in inputs]

"""Compares what a checkpoint recomputes with what it computed the first time."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from gradcheck_cli.capture.live.describing import shown
from gradcheck_cli.numerics.closeness import difference_between
from gradcheck_cli.results.phrases import percent
from gradcheck_cli.rounding.tolerances import breach_limit
from gradcheck_cli.scan.journal import SHARED_STATE, finding_at
from gradcheck_cli.scan.live.context import ScanContext
from gradcheck_cli.scan.live.values import excerpt, rounding_of
from gradcheck_cli.torch_internals import graph

_OUTPUTS = "gradcheck_doctor_outputs"  # its key in a node's metadata
_SEED_WORDS = 2
_ADVICE = (
    "Make the checkpointed code a function of its arguments alone. Draw random numbers from torch's global "
    "generator with preserve_rng_state=True, and pass in whatever changes before the backward."
)


def _is_bookkeeping(tensor: Tensor) -> bool:
    """Whether it may differ and change nothing: a workspace, an unused seed, or running statistics."""
    if tensor.requires_grad:
        return False
    if tensor.dtype == torch.uint8 or (not tensor.is_floating_point() and tensor.numel() <= _SEED_WORDS):
        return True
    frame = sys._getframe()
    while frame.f_back and "gradcheck_cli" in frame.f_code.co_filename:
        frame = frame.f_back
    return frame.f_code.co_name in ("batch_norm", "instance_norm")


@dataclass
class _Region:
    """What one call of a checkpoint has saved, and how much of that has been computed again."""

    origin: object
    saved: list[Tensor | None] = field(default_factory=list)
    dtypes: set[torch.dtype] = field(default_factory=set)
    recomputed: int = 0


class Checkpoints:
    def __init__(self, scan: ScanContext) -> None:
        self._scan = scan
        self._regions: weakref.WeakKeyDictionary[Any, _Region] = weakref.WeakKeyDictionary()
        self._is_found = False  # the model's other blocks would only repeat it

    def see(self, checkpoint: Any, again: bool, tensor: Tensor) -> None:
        """Takes a tensor that a node saves inside `checkpoint(..., use_reentrant=False)`."""
        if checkpoint is None or self._is_found or not (self._scan.is_watching and self._scan.is_sampled):
            return
        with self._scan.working("watch on checkpoints"):
            region = self._regions.get(checkpoint)
            if not again:
                region = self._regions[checkpoint] = region or _Region(self._scan.sites.here("checkpoint"))
                is_telling = graph.is_plain(tensor) and not _is_bookkeeping(tensor)
                region.saved.append(excerpt(tensor) if is_telling else None)
                region.dtypes.add(tensor.dtype)
            elif region and region.recomputed < len(region.saved):
                first = region.saved[region.recomputed]
                region.recomputed += 1
                if first is not None and graph.is_plain(tensor):
                    what = (
                        f"The first to differ is a {shown(tensor)} that {self._scan.sites.here().line} saves"
                    )
                    apart = difference_between(first, excerpt(tensor)).relative
                    self._compare(region.origin, what, apart, region.dtypes)

    def keep_outputs(self, outputs: Sequence[Tensor]) -> None:
        """Takes the results of `checkpoint(..., use_reentrant=True)`."""
        tracked = [output for output in outputs if output.grad_fn is not None and graph.is_plain(output)]
        if tracked and self._scan.is_sampled:
            node: Any = tracked[0].grad_fn
            node.metadata[_OUTPUTS] = [(output.shape, excerpt(output)) for output in tracked]

    def compare_outputs(self, node: Any, recomputed: Sequence[Tensor]) -> None:
        """Takes the roots of a backward pass, and the node inside which it runs, if any."""
        kept = node.metadata.get(_OUTPUTS, ()) if node else ()
        for tensor in recomputed:
            if firsts := [first for shape, first in kept if shape == tensor.shape]:
                apart = min(difference_between(first, excerpt(tensor)).relative for first in firsts)
                # With gradients off the first run may take other kernels, in the autocast's dtype.
                narrow = getattr(node, f"{tensor.device.type}_autocast_kwargs", None) or getattr(
                    node, "device_autocast_kwargs", {}
                )
                dtypes = {tensor.dtype, *([narrow["dtype"]] if narrow.get("enabled") else [])}
                self._compare(graph.origin_of(node), f"Its result is a {shown(tensor)}", apart, dtypes)

    def _compare(self, origin: object, what: str, apart: float, dtypes: set[torch.dtype]) -> None:
        self._scan.did("checkpoints")
        if apart > breach_limit(rounding_of(dtypes), 0.0) and not self._is_found:
            self._is_found = True
            summary = "A checkpoint recomputes something else, so the gradient is not that of the forward."
            how = f"{percent(apart)} away from" if apart < torch.inf else "unlike"
            evidence = [f"{what}. The second time, it is {how} the first."]
            site = self._scan.site(origin)
            self._scan.report(finding_at(site, SHARED_STATE, summary, evidence, _ADVICE, "checkpoint"))

"""Runs torch's own nodes again on the same numbers, to find the first that sums in another order each time.

A step repeats from one state if each of its nodes does. The checks repeat the custom ones, and
`step/collisions.py` finds the writes that race.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from gradcheck_cli.numerics.closeness import relative_difference
from gradcheck_cli.ops.tensors import random_signed
from gradcheck_cli.results.model import Finding, Size
from gradcheck_cli.results.phrases import number
from gradcheck_cli.scan.journal import finding_at
from gradcheck_cli.scan.live.context import ScanContext, quietly
from gradcheck_cli.scan.live.nodes import forward_again, is_routing, readable_saved
from gradcheck_cli.tape.entries import tensors_in
from gradcheck_cli.torch_internals import graph

_RUNS = 2
_RUNS_WHERE_THREADS_MEET = 8
_ADDS_IN_FORWARD = re.compile(r"(Index|Scatter)(Add|Reduce)")  # as do index_put and put with `accumulate`
_ADDS_IN_BACKWARD = re.compile(r"(Index|IndexSelect|Gather|Take|Embedding)Backward")
_USES_ITS_WORKSPACE = re.compile(r"Rnn|Lstm|CopySlices")  # a second backward would not be the same call
_ADVICE = "For equal runs, call torch.use_deterministic_algorithms(True)."


class StepRepeats:
    def __init__(self, scan: ScanContext) -> None:
        self._scan = scan
        self._seen: set[object] = set()  # each kind of node, with its line and shapes
        self._varying: dict[tuple[int, int], Finding] = {}  # by when in the step each ran

    def after(self, node: Any, gradients: Any, cotangents: Any) -> None:
        """Takes a node whose backward has just run, and repeats it unless one like it has been."""
        given, name, position = tensors_in(cotangents), node.name(), graph.position_of(node)
        if not graph.is_built_in(node) or is_routing(node) or _USES_ITS_WORKSPACE.search(name):
            return
        line = getattr(graph.origin_of(node), "line", None)
        kind = name, line, *(tensor.shape for tensor in tensors_in([given, gradients]))
        if kind in self._seen or not given or not all(map(graph.is_plain, given)):
            return
        self._seen.add(kind)
        if (saved := readable_saved(node)) is None:
            return
        self._scan.did("repeatability")
        with quietly(), suppress(RuntimeError):  # a node that cannot run twice proves nothing
            runs = _RUNS_WHERE_THREADS_MEET if _ADDS_IN_BACKWARD.match(name) else _RUNS
            if spread := _spread(lambda: node(*cotangents), runs):
                self._varying[1, -position] = self._finding(node, "backward", spread)
            if (_ADDS_IN_FORWARD.match(name) or saved.get("accumulate")) and gradients[-1] is not None:
                # The node kept its indices. Other values show the order as well as the real ones would.
                values: Tensor = random_signed(gradients[-1], 0).to(gradients[-1].dtype)
                arguments = {"self": torch.zeros_like(given[0]), **saved}
                if spread := _spread(
                    lambda: forward_again(node, arguments, values), _RUNS_WHERE_THREADS_MEET
                ):
                    self._varying[0, position] = self._finding(node, "forward", spread)

    def _finding(self, node: Any, stage: str, spread: float) -> Finding:
        summary = (
            f"The step does not repeat. The {stage} of {node.name()} sums in another order each time, "
            "which changes only the rounding."
        )
        evidence = [f"On the same numbers, its results differ by {number(spread, 2)} of the largest."]
        site = self._scan.site_of(node)
        return finding_at(
            site, ("nondeterminism", "reordering"), summary, evidence, _ADVICE, node.name(), Size(spread)
        )

    def end_backward(self) -> None:
        if self._varying and all(found.cause != "reordering" for found in self._scan.journal.findings):
            self._scan.report(self._varying[min(self._varying)])
        self._varying.clear()


def _spread(run: Callable[[], Any], runs: int) -> float:
    """Returns how far the later runs are from the first, or 0 if any is not finite where that is."""
    results = (list(filter(graph.is_plain, tensors_in(run()))) for _ in range(runs))
    first = next(results)
    spread = max(relative_difference(first, other) for other in results)
    return spread if spread < torch.inf else 0.0

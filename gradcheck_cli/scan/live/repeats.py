"""Runs torch's own nodes again on the same numbers, to find the first that does not repeat.

A step repeats from one state if each of its nodes does. The checks repeat the custom ones.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from gradcheck_cli.numerics.closeness import relative_difference
from gradcheck_cli.ops.tensors import random_signed
from gradcheck_cli.results.model import Finding, Size
from gradcheck_cli.results.phrases import number
from gradcheck_cli.rounding.tolerances import lost_update_limit
from gradcheck_cli.scan.journal import finding_at
from gradcheck_cli.scan.live.context import ScanContext, quietly
from gradcheck_cli.scan.live.nodes import forward_again, is_routing, readable_saved
from gradcheck_cli.scan.live.values import rounding_of
from gradcheck_cli.tape.entries import tensors_in
from gradcheck_cli.torch_internals import graph

_RUNS = 2
_RUNS_WHERE_THREADS_MEET = 8
_RUNS_FOR_A_RACE = 64  # on idle cores the same thread wins most runs, and eight in a row now and then
_SCATTERS = re.compile(r"Index(Put|Add|Copy|Reduce)|Scatter|^Put")  # in the forward
_GATHERS = re.compile(r"^(Index|IndexSelect|Gather|Take|Embedding)Backward")  # and so scatter in the backward
_USES_ITS_WORKSPACE = re.compile(r"Rnn|Lstm|CopySlices")  # a second backward would not be the same call


class StepRepeats:
    def __init__(self, scan: ScanContext, own_hook: object) -> None:
        self._scan, self._own_hook = scan, own_hook
        self._seen: set[object] = set()
        self._first: dict[bool, tuple[tuple[int, int], Finding]] = {}  # by whether it is a race

    def after(
        self, node: Any, gradients: Sequence[Tensor | None], cotangents: Sequence[Tensor | None]
    ) -> None:
        given, name = tensors_in(cotangents), node.name()
        if not graph.is_built_in(node) or is_routing(node) or _USES_ITS_WORKSPACE.search(name):
            return
        line = getattr(graph.origin_of(node), "line", None)
        kind = name, line, *(tensor.shape for tensor in tensors_in([given, gradients]))
        if kind in self._seen or not given or not all(map(graph.is_plain, given)):
            return
        self._seen.add(kind)
        if (saved := readable_saved(node, self._own_hook)) is None:
            return
        self._scan.did("repeatability")
        with quietly(), suppress(RuntimeError):  # a node that cannot run twice proves nothing
            runs = _RUNS_WHERE_THREADS_MEET if _GATHERS.match(name) else _RUNS
            self._repeat(node, "backward", runs, lambda: node(*cotangents))
            # The node kept its indices. Other values show a collision as well as the real ones would.
            if _SCATTERS.search(name) and (source := gradients[-1]) is not None and len(gradients) > 1:
                base, values = torch.zeros_like(given[0]), random_signed(source, 0).to(source.dtype)

                def scatter() -> Any:
                    return forward_again(node, saved, lambda argument: base if argument == "self" else values)

                self._repeat(node, "forward", _RUNS_FOR_A_RACE, scatter)

    def _repeat(self, node: Any, stage: str, runs: int, run: Callable[[], Any]) -> None:
        results = ([t for t in tensors_in(run()) if graph.is_plain(t)] for _ in range(runs))
        first = next(results)
        spread = max(relative_difference(first, other) for other in results)
        if not 0 < spread < torch.inf:
            return
        rounding = rounding_of(tensor.dtype for tensor in first)
        # Only a forward's plain stores can be lost. The backward's sums are atomic, however much cancels.
        is_race = stage == "forward" and spread > lost_update_limit(rounding)
        evidence = [f"On the same numbers, its results differ by {number(spread, 2)} of the largest."]
        if is_race:
            cause, how = "race", "writes one element from several threads, and any of them may win"
            advice = "Remove the duplicate indices, or add the values with index_add or accumulate=True."
        else:
            cause, how = "reordering", "sums in another order each time, which changes only the rounding"
            advice = "For equal runs, call torch.use_deterministic_algorithms(True)."
        summary = f"The step does not repeat. The {stage} of {node.name()} {how}."
        site = self._scan.site_of(node)
        found = finding_at(
            site, ("nondeterminism", cause), summary, evidence, advice, node.name(), Size(spread)
        )
        position = graph.position_of(node)
        order = (0, position) if stage == "forward" else (1, -position)
        if is_race not in self._first or order < self._first[is_race][0]:
            self._first[is_race] = order, found

    def end_backward(self) -> None:
        known = {found.cause for found in self._scan.journal.findings}
        for _, found in self._first.values():
            if found.cause not in known:
                self._scan.report(found)
        self._first.clear()

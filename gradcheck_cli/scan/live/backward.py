"""Hooks the nodes of one backward pass, and shows each to the watches that want it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from gradcheck_cli.ops.under_test import graph_nodes
from gradcheck_cli.scan.live.checkpoints import Checkpoints
from gradcheck_cli.scan.live.context import ScanContext
from gradcheck_cli.scan.live.nodes import is_routing
from gradcheck_cli.scan.live.non_finite import NonFiniteWatch
from gradcheck_cli.scan.live.overwrites import Overwrites
from gradcheck_cli.scan.live.recording import OpRecorder
from gradcheck_cli.scan.live.repeats import StepRepeats
from gradcheck_cli.scan.live.samples import call_of
from gradcheck_cli.scan.live.values import is_finite
from gradcheck_cli.torch_internals import graph, running_node

_WORK = "watch on the backward"


@dataclass
class BackwardWatch:
    scan: ScanContext
    recorder: OpRecorder
    overwrites: Overwrites
    checkpoints: Checkpoints
    non_finite: NonFiniteWatch
    repeats: StepRepeats

    def run(self, engine: Callable[[], Any], roots: Sequence[Tensor]) -> Any:
        """Makes the script's pass from these roots, and returns its result."""
        __tracebackhide__ = True
        outer, handles, result = running_node(), [], None
        with self.scan.working(_WORK):
            self.checkpoints.compare_outputs(outer, roots)
            self.non_finite.check_roots(roots, inside=outer)
            nodes = graph_nodes(roots)
            self.overwrites.find_later_uses(nodes)
            for node in nodes:
                handles += self._hook(node)
        try:
            result = engine()
        except RuntimeError:
            self.non_finite.explain_failure()
            raise
        finally:
            with self.scan.working(_WORK):
                for handle in handles:
                    handle.remove()
                if outer is None:
                    self.non_finite.end_backward(result or ())
                    self.repeats.end_backward()
                    self.overwrites.end_backward()
                else:
                    self.non_finite.end_inner(outer)
        return result

    def _hook(self, node: Any) -> list[Any]:
        """Returns the handles. After the first steps, torch's own nodes are only watched for NaN."""
        if not graph.is_built_in(node) and call_of(node) is None:
            self.recorder.list_unrecorded(node)
        is_leaf = graph.is_leaf(node)  # a hook after a leaf would change how autograd stores its gradient
        if self.scan.is_watching_closely or not graph.is_built_in(node):
            return [
                node.register_prehook(self._before),
                *([] if is_leaf else [node.register_hook(self._after)]),
            ]
        return [] if is_leaf or is_routing(node) else [node.register_hook(self._look_for_nan)]

    def _before(self, cotangents: Sequence[Any]) -> None:
        with self.scan.working(_WORK):
            self.overwrites.before(node := running_node())
            if call := call_of(node):
                self.recorder.before_backward(call, cotangents)

    def _after(self, gradients: Sequence[Any], cotangents: Sequence[Any]) -> None:
        with self.scan.working(_WORK):
            if call := call_of(node := running_node()):
                self.recorder.after_backward(call, gradients, cotangents)
            self._look_for_nan(gradients, cotangents)
            if self.scan.is_watching_closely:
                self.overwrites.after(node, gradients, cotangents)
                self.repeats.after(node, gradients, cotangents)

    def _look_for_nan(self, gradients: Sequence[Any], cotangents: Sequence[Any]) -> None:
        if not all(map(is_finite, gradients)):
            with self.scan.working(_WORK):
                self.non_finite.saw(running_node(), gradients, cotangents)

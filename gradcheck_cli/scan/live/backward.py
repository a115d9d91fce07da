"""Hooks the nodes of one backward pass, and shows each to the watches that want it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from gradcheck_cli.ops.under_test import graph_nodes
from gradcheck_cli.scan.live.checkpoints import Checkpoints
from gradcheck_cli.scan.live.context import ScanContext
from gradcheck_cli.scan.live.nodes import is_routing
from gradcheck_cli.scan.live.non_finite import NonFiniteWatch
from gradcheck_cli.scan.live.overwrites import Overwrites
from gradcheck_cli.scan.live.recording import OpRecorder, call_of
from gradcheck_cli.scan.live.repeats import StepRepeats
from gradcheck_cli.scan.live.samples import SampledPass
from gradcheck_cli.scan.live.values import is_finite
from gradcheck_cli.torch_internals import graph, running_node

Tensors = Sequence[Tensor | None]


class BackwardWatch:
    def __init__(
        self, scan: ScanContext, recorder: OpRecorder, overwrites: Overwrites, checkpoints: Checkpoints
    ) -> None:
        self._scan, self._recorder = scan, recorder
        self._overwrites, self._checkpoints = overwrites, checkpoints
        self.non_finite = NonFiniteWatch(scan, call_of, overwrites.unpack_hook)
        self._repeats = StepRepeats(scan, overwrites.unpack_hook)
        self._passes: dict[Any, SampledPass | None] = {}  # of the custom nodes that are running

    @contextmanager
    def watching(self, roots: Sequence[Tensor], returned: list[Tensor | None]) -> Iterator[None]:
        """Surrounds the pass. The caller puts what `autograd.grad` gives in `returned`."""
        outer = running_node()
        handles: list[Any] = []
        with self._scan.working("watch on the backward"):
            if outer is not None and graph.is_checkpoint(graph.function_of(outer)):
                self._checkpoints.compare_outputs(outer, roots)
            self.non_finite.check_roots(roots, inside=outer)
            self._hook(roots, handles)
        try:
            yield
        finally:
            with self._scan.working("watch on the backward"):
                for handle in handles:
                    handle.remove()
                if outer is None:
                    self.non_finite.end_backward(returned)
                    self._repeats.end_backward()
                    self._overwrites.end_backward()
                else:
                    self.non_finite.end_inner(outer)

    def _hook(self, roots: Sequence[Tensor], handles: list[Any]) -> None:
        nodes, is_watching_closely = graph_nodes(roots), self._scan.is_watching_closely
        self._overwrites.find_later_uses(nodes)
        for node in nodes:
            is_custom = not graph.is_built_in(node)
            if is_custom and call_of(node) is None:
                self._list_unrecorded(node)
            if is_watching_closely or is_custom:
                handles.append(node.register_prehook(self._before))
            # A hook after a leaf would change how autograd stores its gradient.
            if graph.is_leaf(node):
                continue
            if is_watching_closely or is_custom:
                handles.append(node.register_hook(self._after))
            elif not is_routing(node):
                handles.append(node.register_hook(self._after_lightly))

    def _list_unrecorded(self, node: Any) -> None:
        function = graph.function_of(node)
        if function is None and graph.is_cpp_node(node):
            name = node.name().partition("CppNode<")[2].removesuffix(">")
        elif function is not None and (graph.operator_of(function) or not graph.is_torchs_own(function)):
            name = graph.operator_of(function) or function.__name__
        else:
            return
        if all(seen.name != name for seen in self._scan.journal.ops.values()):
            seen = self._recorder.seen(name, name, graph.origin_of(node))
            seen.obstacle = "it is called from C++, TorchScript or a transform, which hides its arguments"

    def _before(self, cotangents: Tensors) -> None:
        with self._scan.working("watch on the backward"):
            node = running_node()
            self._overwrites.before(node)
            if call := call_of(node):
                self._passes[node] = self._recorder.before_backward(call, cotangents)

    def _after(self, gradients: Tensors, cotangents: Tensors) -> None:
        with self._scan.working("watch on the backward"):
            node = running_node()
            call = call_of(node)
            if call:
                self._recorder.after_backward(call, self._passes.pop(node, None), gradients, cotangents)
            if not all(map(is_finite, gradients)):
                self.non_finite.saw(node, gradients, cotangents)
            if self._scan.is_watching_closely:
                self._overwrites.after(node, call, gradients, cotangents)
                self._repeats.after(node, gradients, cotangents)

    def _after_lightly(self, gradients: Tensors, cotangents: Tensors) -> None:
        if not all(map(is_finite, gradients)):
            with self._scan.working("watch on the backward"):
                self.non_finite.saw(running_node(), gradients, cotangents)

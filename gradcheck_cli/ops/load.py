"""Opens a plan's source inside a worker."""

from __future__ import annotations

from gradcheck_cli.capture.calls import CapturedSource
from gradcheck_cli.ops.flat_op import OpFactory
from gradcheck_cli.ops.target import open_target
from gradcheck_cli.plan import OpSource
from gradcheck_cli.spec.sources import KernelSource, TargetSource


def open_source(source: OpSource) -> OpFactory:
    """Imports or compiles the op, once. What the user's own code raises passes through unchanged."""
    if isinstance(source, TargetSource):
        return open_target(source)
    if isinstance(source, KernelSource):
        # Imported late: a user's own op has no need of the kernels' build machinery.
        from gradcheck_cli.ops.bundled import open_kernel

        return open_kernel(source.name, source.fault)
    if isinstance(source, CapturedSource):
        from gradcheck_cli.capture.live.opening import open_captured

        return open_captured(source)
    raise TypeError(f"cannot open a {type(source).__name__}")

"""Opens a plan's source inside a worker."""

from __future__ import annotations

from gradcheck_cli.capture.calls import ForkedCall, OwnCheckFirst, PickledCall
from gradcheck_cli.ops.flat_op import OpFactory
from gradcheck_cli.ops.target import TargetFactory
from gradcheck_cli.plans.plan import OpSource
from gradcheck_cli.spec.sources import KernelSource, TargetSource


def open_source(source: OpSource) -> OpFactory:
    """Imports or compiles the op, once. What the user's own code raises passes through unchanged."""
    if isinstance(source, TargetSource):
        return TargetFactory(source)
    if isinstance(source, KernelSource):
        # Imported late: a user's own op has no need of the kernels' build machinery.
        from gradcheck_cli.ops.bundled import open_kernel

        return open_kernel(source.name, source.fault)
    if isinstance(source, PickledCall | ForkedCall | OwnCheckFirst):
        return _open_captured(source)
    raise TypeError(f"cannot open a {type(source).__name__}")


def _open_captured(source: PickledCall | ForkedCall | OwnCheckFirst) -> OpFactory:
    from gradcheck_cli.capture.live.factory import CapturedFactory
    from gradcheck_cli.capture.live.pickling import inherited, unpack

    call = source.source if isinstance(source, OwnCheckFirst) else source
    live, ambient = unpack(call.payload.read_bytes()) if isinstance(call, PickledCall) else inherited()
    factory = CapturedFactory(live, ambient)
    if isinstance(source, OwnCheckFirst):
        factory.run_own_check(source.settings)
    return factory

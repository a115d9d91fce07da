"""Opens a captured call inside a worker."""

from __future__ import annotations

from gradcheck_cli.capture.calls import CapturedSource, OwnCheckFirst, PickledCall, RerunCall
from gradcheck_cli.capture.live.factory import CapturedFactory
from gradcheck_cli.capture.live.rerun import rerun
from gradcheck_cli.capture.live.shipping import unpack


def open_captured(source: CapturedSource) -> CapturedFactory:
    if isinstance(source, PickledCall):
        return CapturedFactory(*unpack(source.payload.read_bytes()))
    if isinstance(source, RerunCall):
        return CapturedFactory(*rerun(source))
    assert isinstance(source, OwnCheckFirst)
    factory = open_captured(source.source)
    factory.run_own_check(source.settings)
    return factory

"""The single calls that `diagnose` makes around a diagnosis: on a pickled copy, in a fork, or here."""

from __future__ import annotations

import pickle
import uuid
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from gradcheck_cli.capture.calls import ForkedCall, Key, PickledCall
from gradcheck_cli.capture.judging import plan_for
from gradcheck_cli.capture.live import snapshot
from gradcheck_cli.capture.live.describing import describe, own_dtype
from gradcheck_cli.capture.live.hook import LiveCall
from gradcheck_cli.capture.live.in_process import InProcessRoute
from gradcheck_cli.capture.live.pickling import save
from gradcheck_cli.capture.live.requests import FindUses, MakePlainCall
from gradcheck_cli.capture.routes import Route, WorkerRoute
from gradcheck_cli.isolation.messages import Execution, Failure, Point, Request
from gradcheck_cli.isolation.process import OutOfTime
from gradcheck_cli.numerics.closeness import equal_up_to_rounding
from gradcheck_cli.results.model import ORDERS, OpResult, label
from gradcheck_cli.rounding.formats import format_of
from gradcheck_cli.session import Session

_DEATHS = ("memory/crash", "error/exception")  # a signal, or a library that calls exit
_FILL, _OTHER_FILL = 0x40, 0xBF  # as floats, either and its complement are of ordinary size and opposite sign
_UNCONFIRMED = (
    "This was found on a pickled copy of your function. It could not be confirmed on the original, since "
    "that takes a fork, and CUDA had started or the time was up. If the function holds a handle into a "
    "native library, the copy may be at fault: gradcheck-doctor watch and pytest --gradcheck-doctor can tell."
)


class _Answer(NamedTuple):
    # "refused" is an exception, or a route that is not open. It says that no harm was done.
    ending: Literal["done", "refused", "died", "hung"]
    reply: Any = None


@dataclass(frozen=True)
class Errands:
    folder: Path
    session: Session
    timeout: float
    deadline: float  # of the budget; a request that it cuts counts as hung

    def find_uses(self, call: LiveCall) -> Any:
        """Returns the reply to FindUses, or None. The call runs in this process only if the probes would."""
        request = FindUses(Point(1, own_dtype(call), 0))
        answer = self._on_copy(call, request)
        if answer.ending == "refused":
            return self._here(call, request).reply
        return (self._in_fork(call, request) if answer.ending == "died" else answer).reply

    def confirmed(self, call: LiveCall, result: OpResult) -> OpResult | None:
        """Returns a copy's result if the original bears it out, with a note if that is not known, or None.

        Only a crash or a wrong gradient is put to this test, in which both make the same plain call. Memory
        errors, races and state also differ between processes, so a difference counts only if both repeat.
        """
        died = label(result) in _DEATHS
        if not died and result.verdict != "wrong-gradient":
            return result
        point = Point(ORDERS[call.stock_check], own_dtype(call), 0, execution=Execution(threaded=False))
        unconfirmed = replace(result, notes=[*result.notes, _UNCONFIRMED])

        def plain(route: Callable[..., _Answer], fill: int | None) -> _Answer:
            ending, reply = route(call, MakePlainCall(point, fill))
            return _Answer(ending, pickle.loads(reply) if reply else [])

        def alike(first: _Answer, second: _Answer) -> bool:
            return first.ending == second.ending and equal_up_to_rounding(
                first.reply, second.reply, format_of(point.dtype)
            )

        copy = plain(self._on_copy, _FILL)
        if copy.ending == "hung":
            return unconfirmed
        if copy.ending != ("died" if died else "done"):
            return result  # it takes more than a plain call on one thread
        original = plain(self._in_fork, _FILL)
        if is_made_here := original.ending == "refused" and not died:
            original = plain(self._here, None)
        if original.ending in ("refused", "hung"):
            return unconfirmed
        if original.ending == "died" or alike(copy, original):
            return result
        again = plain(self._here, None) if is_made_here else plain(self._in_fork, _OTHER_FILL)
        return None if alike(original, again) and alike(copy, plain(self._on_copy, _OTHER_FILL)) else result

    def _on_copy(self, call: LiveCall, request: Request[Any]) -> _Answer:
        if save(call, payload := self.folder / "errand"):
            return _Answer("refused")
        return self._ask(WorkerRoute(self.session, PickledCall(payload)), call, request)

    def _in_fork(self, call: LiveCall, request: Request[Any]) -> _Answer:
        """Asks on the user's own objects and native state, at no risk to this process."""
        address = self.folder / f"{uuid.uuid4().hex}.snapshot"
        try:
            if not snapshot.take(call, address, self.session.scratch, for_errand=True):
                return _Answer("refused")
            return self._ask(WorkerRoute(self.session, ForkedCall(address)), call, request)
        finally:
            snapshot.release(address)

    def _here(self, call: LiveCall, request: Request[Any]) -> _Answer:
        return self._ask(InProcessRoute(call, None), call, request)

    def _ask(self, route: Route, call: LiveCall, request: Request[Any]) -> _Answer:
        plan = plan_for(describe(call, Key("errand"), None, ()), "errand")
        plan = replace(plan, timeout=self.timeout, deadline=self.deadline)
        try:
            reply = route.ask(plan, request, is_sound=lambda reply: True)
        except OutOfTime:
            return _Answer("hung")
        if not isinstance(reply, Failure):
            return _Answer("done", reply)
        if not reply.spoils_worker:
            return _Answer("refused")
        return _Answer("hung" if reply.kind == "timeout" else "died")

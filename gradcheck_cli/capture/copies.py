"""Whether a call's pickled copy acts like the original, judged by the user's own check.

Where the user has made no check, `live/control.py` makes a plain call in its place.
"""

from __future__ import annotations

from gradcheck_cli.capture.calls import CapturedCall, Ending
from gradcheck_cli.capture.routes import WorkerRoute
from gradcheck_cli.plans.plan import OpPlan
from gradcheck_cli.results.model import OpResult

_BY_NUMBERS = ("precision", "wrong-gradient")  # verdicts on ops whose Jacobians should repeat


class PickledCopy:
    def __init__(
        self,
        route: WorkerRoute,
        plan: OpPlan,
        call: CapturedCall,
        observed: Ending | None,
        *,
        is_only_way: bool,
    ) -> None:
        """`observed` is how the original ended in the user's process, if it was made there."""
        self._is_only_way = is_only_way
        self.route, self._plan, self._call, self._observed = route, plan, call, observed
        draws_nothing = call.stock_check == "gradcheck" or "grad_outputs" in call.extras
        self.must_repeat_jacobians = bool(observed and observed.jacobians and draws_nothing)
        self._ending: Ending | None = None

    def ending(self) -> Ending:
        """Returns how the user's own check ends on the copy. It is made only once."""
        self._ending = self._ending or self.route.own_check(self._plan)
        return self._ending

    def acts_like_original(self, result: OpResult) -> bool:
        """Whether the copy, whose diagnosis this is, fails or passes just as the original did."""
        observed = self._observed
        if result.cause == "timeout" and (observed is None or observed.outcome == "timeout"):
            return True
        trouble = self.route.trouble(self._plan) if result.verdict == "error" else None
        if observed is None:
            # The other route is then the caller's own process, which must not be put at risk.
            return trouble is None or trouble.spoils_worker
        if trouble is not None:
            return Ending.raised(trouble.name, trouble.message).message == observed.message
        if observed.outcome == "crash" and result.verdict == "memory":
            return True
        # A mismatch in both proves little: rounding also fails a copy that has lost the bug, or gained one.
        may_have_gained = self._call.is_native and bool(result.defect)
        if self.must_repeat_jacobians and (may_have_gained or result.verdict in _BY_NUMBERS):
            return self.ending().jacobians == observed.jacobians
        if may_have_gained and not self._is_only_way and (observed.failed or result.verdict != "memory"):
            return False  # there are no numbers to compare
        outcomes = {trial.outcome for trial in result.trials}
        return observed.outcome in outcomes or self.ending().outcome == observed.outcome

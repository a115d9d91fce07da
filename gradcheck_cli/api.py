"""The Python API: gradcheck's own arguments in, a diagnosis out."""

from __future__ import annotations

import atexit
import functools
import math
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

from gradcheck_cli.capture.calls import Key, PickledCall
from gradcheck_cli.capture.judging import judge, plan_for
from gradcheck_cli.capture.live.describing import describe
from gradcheck_cli.capture.live.errands import Errands
from gradcheck_cli.capture.live.hook import LiveCall
from gradcheck_cli.capture.live.in_process import InProcessRoute
from gradcheck_cli.capture.live.parameters import trainable, with_nested, with_parameters
from gradcheck_cli.capture.routes import WorkerRoute
from gradcheck_cli.ops.reach import Reach
from gradcheck_cli.ops.signatures import applied
from gradcheck_cli.plans.options import Names, PlanOptions
from gradcheck_cli.plans.plan import OpPlan
from gradcheck_cli.report.notebook import DisplayedResult, displayable
from gradcheck_cli.report.terminal import op_section
from gradcheck_cli.results.model import ORDERS, StockCheck, TrialCheck
from gradcheck_cli.session import Session
from gradcheck_cli.system.frames import user_stack
from gradcheck_cli.tape import hooks

_WIDTH = 72  # of 80 columns, pytest's margin takes the rest


def diagnose(
    func: Callable[..., Any],
    inputs: Any,
    *,
    check: StockCheck = "gradcheck",
    reference: Callable[..., Any] | None = None,
    checks: str | Sequence[str] | None = None,
    surrogate: bool = False,
    max_error: float = OpPlan.max_error,
    timeout: float = OpPlan.timeout,
    budget: float | None = None,
    allow: Names = None,
    modes: Names = None,
    explore: bool = False,
    **options: Any,
) -> DisplayedResult:
    """Says whether the gradient of `func` at `inputs` is right, and why torch's check fails if it does.

    Tensors inside the inputs, as in a list or a dataclass, are checked too, and so are the parameters of the
    modules that the call uses.
    With a `reference`, the same function in plain torch, outputs and gradients are compared with its own,
    and gradcheck is run only if `checks` lists it. `surrogate`, `allow`, `modes` and `explore` are a spec's.
    `options` are the keywords of torch's `gradcheck`, or of `gradgradcheck` if `check` names that.
    `max_error` is the relative error that a gradient may have on purpose. `timeout` is the seconds that
    one call of `func` may take, and `budget` those for the whole diagnosis.
    The result's `report()` is the text that the command line prints.
    Raises TypeError or ValueError only for arguments that make no check.
    """
    if check not in get_args(StockCheck):
        raise ValueError(f"check must be 'gradcheck' or 'gradgradcheck', not {check!r}")
    if not callable(func):
        raise TypeError(f"func must be callable, not {type(func).__name__}")
    if not (reference is None or callable(reference)):
        raise TypeError(f"reference must be callable, not {type(reference).__name__}")
    listed = _checks(check, checks, has_reference=reference is not None, surrogate=surrogate)
    check = "gradgradcheck" if "gradgradcheck" in listed else check
    if not (timeout > 0 and max_error >= 0):
        raise ValueError("timeout must be positive, and max_error must not be negative")
    chosen = PlanOptions.read(allow, modes, explore, budget)
    live = LiveCall.bind(check, (func, tuple(inputs) if isinstance(inputs, Iterator) else inputs), options)
    live = with_nested(replace(live, function=applied(func), reference=applied(reference)))
    has_checked_input = any(tensor.requires_grad for tensor in live.tensors)
    if not has_checked_input and not trainable(live, Reach(live.function, live.constants)):
        raise ValueError("nothing requires grad: no tensor among the inputs, and no parameter of a module")
    with hooks.paused(), _workers() as session, tempfile.TemporaryDirectory(dir=session.scratch) as folder:
        if budget:
            session.wait_until_ready()
        deadline = time.monotonic() + (budget or math.inf)
        errands = Errands(Path(folder), session, timeout, deadline)
        live, unchecked = with_parameters(live, errands.find_uses)
        call = describe(live, Key(user_stack()[0]), Path(folder) / "payload", unchecked)
        plan = plan_for(call, call.function)
        plan = chosen.apply(replace(plan, max_error=max_error, timeout=timeout, deadline=deadline))
        plan = replace(
            plan, way_in="api", checks=listed, has_reference=reference is not None, surrogate=surrogate
        )
        note = f"The function {call.why_no_copy}. On a CPU, gradcheck-doctor watch and pytest can isolate it."
        pickled = WorkerRoute(session, PickledCall(call.payload)) if call.payload else None
        confirm = functools.partial(errands.confirmed, live)
        return displayable(judge(plan, call, None, InProcessRoute(live, note), pickled, confirm))


def _checks(
    check: StockCheck, checks: str | Sequence[str] | None, *, has_reference: bool, surrogate: bool
) -> tuple[TrialCheck, ...]:
    """Returns the trials that the keywords ask for. Raises ValueError for one that cannot be made."""
    usual: list[str] = ["reference"] if has_reference else [check]
    if check == "gradgradcheck":
        usual.append(check)
    names = [checks] if isinstance(checks, str) else list(checks or usual)
    if unknown := [name for name in names if name not in ORDERS]:
        raise ValueError(f"checks may list {', '.join(ORDERS)}, and not {unknown[0]!r}")
    if not has_reference and (surrogate or "reference" in names):
        raise ValueError(
            "there is nothing to compare with; pass reference=, the same function in plain torch"
        )
    return tuple(name for name in ORDERS if name in names)


def assert_gradients(
    func: Callable[..., Any], inputs: Any, *, verbose: bool = False, **options: Any
) -> DisplayedResult:
    """As `diagnose`, but raises AssertionError with the report unless the gradient is shown to be right.

    `verbose` puts all the evidence, the trials and the charts in it.
    """
    __tracebackhide__ = True
    result = diagnose(func, inputs, **options)
    if result.defect is not False or result.verdict == "skipped":
        section = op_section(result, width=_WIDTH, ascii_only=True, verbose=verbose, switch="verbose=True")
        raise AssertionError(f"\n{section}")
    return result


@contextmanager
def _workers() -> Iterator[Session]:
    """Yields this process's session. An interrupt or a test's timeout ends that, and not the caller."""
    session = _session(os.getpid())
    try:
        yield session
    except BaseException:
        _session.cache_clear()
        session.close()
        raise


@functools.cache
def _session(process: int) -> Session:
    """Returns this process's session, kept so that only the first diagnosis waits for torch's import."""
    session = Session(jobs=1)
    atexit.register(lambda: session.close() if os.getpid() == process else None)
    return session

"""Chooses the experiment that shows a finding, and says what it can and cannot show."""

from __future__ import annotations

from dataclasses import asdict, dataclass

from gradcheck_cli.formats import format_of
from gradcheck_cli.model import Finding, OpResult, Trial
from gradcheck_cli.plan import OpPlan, Setting
from gradcheck_cli.repro.literals import literal

_RUNS = 200
_RUNS_WHEN_LARGE = 10
_LEAST_BREACH = 1e-3
_DIES = "A fatal signal is the finding itself: Python then prints the stack, and the script dies of it."
_ASAN = (
    "For the line at fault, build the op with -fsanitize=address -g and run:\n"
    "  LD_PRELOAD=$(cc -print-file-name=libasan.so) ASAN_OPTIONS=detect_leaks=0:handle_segv=2 "
    "python {script}"
)
_SANITIZER = "  PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool {tool} python {{script}}"


@dataclass(frozen=True)
class Experiment:
    body: str  # of a function that returns what it saw; `case(seed)` is the function under test
    explanation: str  # may hold {script}


def experiment_for(plan: OpPlan, op: OpResult, finding: Finding) -> Experiment:
    trials = [
        trial
        for trial in op.trials
        if (trial.check, trial.dtype, trial.params) == (finding.check, finding.dtype, finding.params)
    ]
    large = any(trial.outcome == "too-large" for trial in trials)
    stock = "run(case(SEED))" if large else _stock_call(plan, finding, trials)
    if finding.verdict == "memory":
        return _memory(finding, stock, on_gpu=(op.device or "").startswith("cuda"))
    if finding.verdict == "nondeterminism":
        return _repeats(finding, _RUNS_WHEN_LARGE if large else _RUNS)
    if "error" in finding.conditions:
        return _wrong_value(finding)
    if "rule" in finding.conditions:
        return _breach(finding, plan.max_error)
    if finding.cause in ("non-finite", "domain"):
        return Experiment(
            "return not_finite(case(SEED))", "It looks for NaN and infinity in one forward and backward."
        )
    if finding.cause == "timeout":
        slow = f"with_deadline(make_case(SEED), {literal(plan.timeout)})"
        return Experiment(
            f"run({slow})\n{stock.replace('make_case(SEED)', slow)}",
            f"A call that takes over {plan.timeout:g} s prints where it is, and ends the script.",
        )
    if finding.verdict in ("precision", "inconclusive"):
        caveat = (
            "That is the test's fault: the gradient is right."
            if finding.verdict == "precision"
            else "Whichever way that ends, it does not settle whether the gradient is right."
        )
        return Experiment(f"return raises(lambda: {stock})", f"It runs torch's own check. {caveat}")
    return Experiment(
        f"return raises(lambda: run(case(SEED))) or raises(lambda: {stock})",
        "It makes one forward and backward and then runs torch's own check, until one of them fails.",
    )


def _stock_call(plan: OpPlan, finding: Finding, trials: list[Trial]) -> str:
    failed = [trial for trial in trials if trial.seed == finding.seed and trial.outcome != "pass"]
    # With several settings, the one that the finding took apart.
    failed.sort(key=lambda trial: finding.curve is None or trial.eps != finding.curve.eps)
    setting = plan.settings[0]
    if failed:
        setting = Setting(failed[0].eps, failed[0].atol, failed[0].rtol, failed[0].nondet_tol)
    options = ", ".join(f"{name}={literal(value)}" for name, value in asdict(setting).items())
    if finding.check == "gradgradcheck":
        return f"gradgradcheck(make_case(SEED), SEED, {options})"
    return f"gradcheck(make_case(SEED), {options})"


def _memory(finding: Finding, stock: str, *, on_gpu: bool) -> Experiment:
    if finding.cause == "uninitialized":
        more = "run:\n" + _SANITIZER.format(tool="initcheck") if on_gpu else "run it under valgrind."
        return Experiment(
            "return reads_unwritten(case(SEED))",
            "It fills what torch.empty and its kin return with zeros and then with poison, and compares the "
            f"results. For memory that torch does not allocate, {more}",
        )
    if on_gpu:
        return Experiment(
            "left_to_the_sanitizer(case(SEED))",
            "torch alone cannot see a stray access on a GPU, unless it is so far out that CUDA raises. "
            "The script only makes the calls, and exits with 3 if they all return. To see the access, run:\n"
            + _SANITIZER.format(tool="memcheck"),
        )
    if finding.cause == "out-of-bounds":
        return Experiment(
            f"return strays(case(SEED), alignment={finding.conditions.get('alignment', 1)})",
            f"It puts each tensor against unmapped pages, so that a stray access faults. {_DIES} Memory that "
            "torch does not allocate has no such guard.",
        )
    return Experiment(
        f"crashes(case(SEED))\n{stock}",
        f"It calls the op in the ways that autograd may, and then runs torch's own check. {_DIES}\n{_ASAN}",
    )


def _repeats(finding: Finding, runs: int) -> Experiment:
    rounding = f"{format_of(finding.dtype or '').reordering:.1g}"
    if finding.cause == "state":
        return Experiment(
            f"return history_matters(case(SEED), case(SEED + 1), tolerance={rounding})",
            "It makes the same call first in a process and after other calls, and compares the results.",
        )
    if finding.cause == "race":
        return Experiment(
            f"return repeats_differ(pinned(case(SEED), SEED), runs={runs}, tolerance={rounding})",
            "It repeats one call with the generators pinned, and looks for more than rounding in the "
            "differences. A race depends on timing, so other hardware may hide it.",
        )
    return Experiment(
        f"return repeats_differ(case(SEED), runs={runs}, tolerance=0)",
        "It repeats one call and compares the results bit for bit. The gradient is right.",
    )


def _wrong_value(finding: Finding) -> Experiment:
    conditions = finding.conditions
    subject = "case(SEED)"
    if conditions["in_float64"]:
        subject = "in_float64(case(SEED), case(SEED).tensors)"
    precise = {
        None: "",
        "float64": ", precise=lambda at: in_float64(case(SEED), at)",
        "reference": ", precise=lambda at: in_float64(case(SEED, reference=True), at)",
    }[conditions["witness"]]
    entry = f"entry = Entry(input={finding.input!r}, element={finding.element}, output={finding.output})"
    options = f"entry, tolerance={literal(float(format(conditions['error'] / 4, '.2g')))}{precise}"
    if conditions["moved"]:
        attempts = f"(wrong_value(moved({subject}, SEED + n), {options}) for n in range(1, 9))"
        call = f"attempts = {attempts}\nreturn next(filter(None, attempts), None)"
    else:
        call = f"return wrong_value({subject}, {options})"
    return Experiment(
        f"{entry}\n{call}",
        "It compares the backward with finite differences of the forward, at one entry of the Jacobian and "
        "over a ladder of steps.",
    )


def _breach(finding: Finding, max_error: float) -> Experiment:
    precision = format_of(finding.dtype or "")
    tolerance = f"tolerance={max(_LEAST_BREACH, min(max_error, 1.0), 4 * precision.allowance):.2g}"
    large = 16 if precision.eps > format_of("float32").eps else 1024
    call = {
        "input-changed": "overwrites(case(SEED))",
        "cotangent-changed": "overwrites(case(SEED))",
        "zero": "ignores_zero(case(SEED))",
        "undefined": "mishandles_none(case(SEED))",
        "sign": f"not_proportional(case(SEED), -1, {tolerance})",
        "scale": f"not_proportional(case(SEED), {large}, {tolerance})",
        "sum": f"not_additive(case(SEED), {tolerance})",
        "cotangent-layout": f"cotangent_layout_matters(case(SEED), {tolerance})",
        "input-layout": f"input_layout_matters(case(SEED), {finding.input!r}, {tolerance})",
        "drawn-layout": f"input_layout_matters(case(SEED), {finding.input!r}, {tolerance})",
        "frozen": f"freezing_matters(case(SEED), {tolerance})",
        "thread": f"thread_matters(case(SEED), {tolerance})",
    }[finding.conditions["rule"]]
    return Experiment(
        f"return {call}", "It makes calls that autograd treats as equivalent, and compares them."
    )

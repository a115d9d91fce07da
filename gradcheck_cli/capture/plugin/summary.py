"""The plugin's lines at the end of pytest's output."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from gradcheck_cli.results.catalog import precedence
from gradcheck_cli.results.model import OpResult, label
from gradcheck_cli.results.phrases import count, listed, percent

PASSED = "it passed, and only --gradcheck-doctor-all judges passing tests"
_MOST_TESTS = 10  # named under one kernel and verdict


def _outcome(op: OpResult) -> str:
    allowed = ", ".join(dict.fromkeys(found.rule or label(found) for found in op.allowed))
    return f"{label(op)}, allowing {allowed}" if allowed else label(op)


def line_of_check(op: OpResult) -> str:
    return f"{op.name}: {_outcome(op)} ({op.seconds:.1f} s)"


def lines_of_kernels(ops: Sequence[OpResult]) -> Iterator[str]:
    """Yields a line for each kernel and verdict, the gravest first, and then its tests' findings."""
    groups: dict[tuple[str, str], list[OpResult]] = {}
    for op in sorted(ops, key=lambda op: (precedence(op.verdict, op.cause), op.name)):
        groups.setdefault((op.name, _outcome(op)), []).append(op)
    for (kernel, outcome), group in groups.items():
        seconds = sum(op.seconds for op in group)
        yield f"{kernel}: {outcome} in {count(len(group), 'test')} ({seconds:.1f} s)"
        told = [(op.test, said) for op in group if (said := _claim(op))]
        yield from (f"  {test}: {said}" for test, said in told[:_MOST_TESTS])
        if len(told) > _MOST_TESTS:
            yield f"  and {len(told) - _MOST_TESTS:,} more"


def _claim(op: OpResult) -> str:
    claims = [found.summary for found in op.findings[:1]]
    if misses := [f"{name} {percent(error)} off" for name, error in (op.test_misses or {}).items() if error]:
        claims.append(f"It passes with the gradient of {listed(misses, len(misses))}.")
    elif op.test_misses:
        claims.append("It caught every planted error.")
    return " ".join(claims)


def lines_of_unjudged(reasons: Counter[str], *, has_results: bool) -> Iterator[str]:
    if not has_results:
        yield "Nothing was diagnosed." if reasons else "Nothing was diagnosed, since no test ran."
    for reason, tests in reasons.most_common():
        if reason != PASSED or not has_results:
            yield f"Not judged, {count(tests, 'test')}: {reason}."

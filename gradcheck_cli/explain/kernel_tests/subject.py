"""Tells whether a failed comparison was of a gradient or of an output."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Literal

from gradcheck_cli.explain.failure import Clue, Guess, Interpretation
from gradcheck_cli.explain.log import Log

Subject = Literal["gradient", "output", "unknown"]

# Words such as autograd, no_grad, grad_fn and upgrade turn up in logs that compare no gradients.
_GRAD = r"(?<!auto)(?<!no_)(?<!requires_)(?<!up)(?<!de)(?<!tiny)grad(?!_fn|_mode|e|io|u)"
ABOUT_A_GRADIENT = rf"{_GRAD}|backward(?!s? compat)|bwd|jacob|vjp|jvp|theoretical"
# dq, dk_ref, tri_dbeta, dh0, d_weight, x.grad
GRADIENT_NAME = (
    rf"{_GRAD}|(?<![a-z0-9])d(?:_(?!model|head)[a-z]|(?:[a-df-np-z]|[qk]?kv|g[kv]|dt|h[t0]|alpha|beta|gamma"
    r"|delta|out|bias|weights?|inputs?|logits|scale|state|residual|query|key|value)\d?(?![a-z0-9]))"
)
OUTPUT_NAME = r"(?<![a-z0-9])(?:o|y|out|outputs?|logits|loss|lse|fwd|forward)\d?(?![a-z0-9])"

_STATEMENT = r"(?<![\w])(def )?\w{0,30}(?:close|equal)\w{0,20}\(|assert (?=\(?[a-z_(])(?!false)"
# A helper's own parameters say nothing: its caller, further up, names the tensors.
_PASSED_ON = r" ?(?:\*|(?:actual|expected|desired|compare|comparison|tensor1|first|prefix|a|x),)"
_TEST_NAME = r"(?:___ (?:\w{1,80}\.)?|::|fail: |in |def )(test\w{0,120})"
_PROSE_ON_AN_OUTPUT = r"\b(?:forward|fwd|outputs? (?:differ|mismatch|(?:is|are|do|does) (?:not|wrong|off)))"
_BEFORE, _NEAR, _AFTER = 12_000, 2500, 600
_ARGUMENTS = 160


def subject_of(log: Log, earliest: int, position: int) -> tuple[Subject, int | None]:
    """Returns what the assertion at `position` compared, and where the statement that shows it stands."""
    start = max(earliest, position - _BEFORE)
    tests = log.search_all(_TEST_NAME, start, position)
    test = tests[-1][1] if tests else ""
    of_backward, of_forward = re.search(ABOUT_A_GRADIENT, test), re.search("forward|fwd", test)
    if statement := _failing_statement(log, start, position):
        arguments = _arguments(log.words[statement.end() : min(statement.end() + _ARGUMENTS, position)])
        if re.search(GRADIENT_NAME, arguments):
            return "gradient", statement.start()
        # In a test of a backward kernel alone, its "output" is a gradient.
        if re.search(OUTPUT_NAME, arguments) and (of_forward or not of_backward):
            return "output", statement.start()
    if of_forward and not of_backward:
        return "output", tests[-1].start(1)
    near = max(start, position - _NEAR), position + _AFTER
    if of_backward or log.search(rf"{ABOUT_A_GRADIENT}|\bd[qkvxw]\b", *near):
        return "gradient", None
    forward = log.search(_PROSE_ON_AN_OUTPUT, max(start, position - 300), position)
    return ("output", forward.start()) if forward else ("unknown", None)


def _failing_statement(log: Log, start: int, position: int) -> re.Match[str] | None:
    """Returns the last comparison above the message, since a listing or a traceback ends where it failed."""
    for statement in reversed(log.search_all(_STATEMENT, start, position)):
        if not statement[1] and not re.compile(_PASSED_ON).match(log.words, statement.end()):
            return statement
    return None


def _arguments(text: str) -> str:
    depth = 1
    for bracket in re.finditer(r"[()]| <=? |assertionerror", text):
        depth += {"(": 1, ")": -1}.get(bracket[0], -depth)
        if depth == 0:
            return text[: bracket.start()]
    return text


def reading_about(subject: Subject, guess: Guess, evidence: list[Clue]) -> Interpretation:
    """Words a guess, which was made as if for a gradient, for what was really compared."""
    if subject == "output":
        guess = replace(
            guess,
            verdict="wrong-output" if guess.verdict == "wrong-gradient" else guess.verdict,
            alternatives=tuple("wrong-output" if v == "wrong-gradient" else v for v in guess.alternatives),
        )
        return Interpretation(
            guess, evidence, "An output is not close to the reference's.", "output-mismatch"
        )
    if subject == "gradient":
        return Interpretation(guess, evidence, "A gradient is not close to the reference's.")
    unsure = Clue("The text does not show whether this tensor is a gradient. It is read as one.")
    guess = replace(guess, confidence="low", alternatives=(*guess.alternatives, "wrong-output"))
    return Interpretation(guess, [*evidence, unsure], "A tensor is not close to the reference's.")


def reading_of_assertion(log: Log, earliest: int, position: int, guess: Guess) -> Interpretation:
    subject, shown = subject_of(log, earliest, position)
    evidence = [log.clue(guess.reason, *(entry.position for entry in guess.quote))]
    if shown is not None:
        evidence.append(
            log.clue(f"The test compared {'a' if subject == 'gradient' else 'an'} {subject}.", shown)
        )
    return reading_about(subject, guess, evidence)

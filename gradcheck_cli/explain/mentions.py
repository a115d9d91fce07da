"""Tells a message that was raised from one that is only written in source code or denied in prose."""

from __future__ import annotations

import re
from enum import Enum

from gradcheck_cli.explain.log import Log

# Python warns once in a process and pytest moves warnings to the end, so this may stand anywhere in a log.
DTYPE_WARNING = "requires gradient (?:and )?is not (?:of|a) double precision"
_REACH = 260

_CODE_THAT_TAKES_A_STRING = re.compile(
    r"""(?:raise|return|throw)\ [\w.:]{1,60}\ ?\(
    |(?:fail_test|warn|printf?|write|torch_check|at_error|assert\w{0,20}|raises|skip\w{0,20}|xfail
        |filterwarnings|search|match|compile|startswith)\ ?\(
    |(?<!error\()(?:msg|message|match|pattern|regex|reason|_str|prefix)\ ?\+?=\ ?(?:\(|(?=[rf]?["']))""",
    re.VERBOSE,
)
_TOKEN = re.compile(r""""[^"]*"|'[^']*'|[()"']|error:""")
# How pytest, IPython, rich and Python's own traceback point at the statement that was running.
_POINTER = re.compile(
    r"(?:^|(?:^| )> |-> ?\d{1,6} |❱ \d{1,6} |line \d{1,6},? in (?:\S{1,80} )?|: in \S{1,80} )$"
)
_TESTED_FOR = re.compile(r"""[^"']{0,80}["'] (?:not )?in (?:str\(|repr\(|e\b|err|msg|out|std)""")
_DENIAL = re.compile(r"\b(?:no|not|without|never|zero)(?: (?:more|longer|any|an?|cuda|see|get|gives?))* $")


class Usage(Enum):
    RAISED = "raised"
    RUNNING = "running"  # in the source line that a traceback points at
    MENTIONED = "mentioned"


def usage_of(words: str, start: int, end: int) -> Usage:
    before = words[max(start - _REACH, 0) : start]
    if before.endswith(("gradcheckerror: ", "runtimeerror: ", "assertionerror: ")):
        return Usage.RAISED
    if _DENIAL.search(before[-30:]) or _TESTED_FOR.match(words, end):
        return Usage.MENTIONED
    if '"' not in before and "'" not in before:
        return Usage.RAISED
    for code in _CODE_THAT_TAKES_A_STRING.finditer(before):
        if _ends_inside_a_string(before[code.end() :], depth=int(code[0].endswith("("))):
            raises = code[0].startswith(("raise ", "return "))
            running = raises and is_running(words, start - len(before) + code.start())
            return Usage.RUNNING if running else Usage.MENTIONED
    return Usage.RAISED


def is_running(words: str, statement: int) -> bool:
    return _POINTER.search(words[max(statement - 120, 0) : statement]) is not None


def _ends_inside_a_string(arguments: str, depth: int) -> bool:
    for token in _TOKEN.findall(arguments):
        if token in ("'", '"'):
            return True
        depth += (token == "(") - (token == ")")
        if depth <= 0 or token == "error:":
            break
    return False


def first_raised(log: Log, pattern: str) -> int | None:
    """Returns where these words are first printed by a program, and not only mentioned."""
    raised = (found for found in log.find(pattern) if usage_of(log.words, *found.span()) is Usage.RAISED)
    return next((found.start() for found in raised), None)

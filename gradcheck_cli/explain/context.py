"""Reads how a check was set up from the text around its failure."""

from __future__ import annotations

import math
import re

from gradcheck_cli.explain.arrays import NUMBER
from gradcheck_cli.explain.failure import LoggedSetup
from gradcheck_cli.explain.log import Log
from gradcheck_cli.plans.plan import SETTING_NAMES

_SETTING_SPELLINGS = {
    "eps": "eps", "numeric_eps": "eps", "stepsize": "eps", "numeric_grad_delta": "eps",
    "atol": "atol", "rtol": "rtol", "max_relative_error": "rtol",
    "nondet_tol": "nondet_tol", "gradcheck_nondet_tol": "nondet_tol",
}  # fmt: skip
_SETTING = rf"(?<![\w.])({'|'.join(_SETTING_SPELLINGS)})(?:'?:| ?=) ?({NUMBER})(?![\w*/]| [*/])"
# Defaults in a listed signature, and the eps of a layer or an optimiser, are not the check's.
_ANOTHER_CALL = re.compile(
    r"(?:def \w{1,60}|norm\w{0,4}|adam\w{0,3}|rmsprop|allclose)\((?:[^()]|\([^()]*\))*$"
)
TEST_HEADING = r"___ \S{1,300} ___|\b(?:fail|error)(?: \[[\d.]{1,10}s\])?: test|\[ run \]"
DTYPES = {
    "float64": "float64", "double": "float64", "float32": "float32", "float": "float32",
    "float16": "float16", "half": "float16", "bfloat16": "bfloat16",
    "complex128": "complex128", "cdouble": "complex128", "complex64": "complex64", "cfloat": "complex64",
}  # fmt: skip
_DTYPE = (
    r"(?:dtype ?[=:] ?(?:torch\.|j?np\.|<class 'numpy\.|')?|_(?:cuda|cpu|xpu|mps)_|device<)"
    rf"({'|'.join(DTYPES)})\b|\.(double|half)\(\)"
)
_GPU = (
    r"device ?= ?['\"]cuda|\.cuda\(\)|cuda(?: runtime)? error|hip error|cuda: |\[cuda\]|_cuda[_:]|"
    r"cuda:\d|too many resources|no kernel image|triton error|"
    r"cudaplace|gpuplace|place\(gpu|gpudevice|by gpu|\.cu:\d|__global__|cudaerror|cuda_error|cuda out of"
)
_CPU = r"device ?= ?['\"]cpu|_cpu_|cpuplace|place\(cpu|cpudevice"
_DIMENSIONS = r"(\d{1,7}(?:, ?\d{1,7}){0,7})"
_SHAPES = (
    rf"tensor\[size=\({_DIMENSIONS}",
    rf"torch\.(?:randn?|ones|zeros|empty)\([(\[]?{_DIMENSIONS}(?=,?[)\]]|, ?\w{{1,20}}=)",
    rf"shape[:=] ?[(\[]{_DIMENSIONS}",
    rf"torch\.size\(\[{_DIMENSIONS}",
)
_MAX_SHAPES = 6
_BEFORE, _AFTER = 20_000, 1500


def own_stretch(log: Log, position: int, earliest: int, latest: int) -> tuple[int, int]:
    """Returns the text around a message that belongs neither to another failure nor to another test."""
    start, end = max(earliest, position - _BEFORE, 0), min(latest, position + _AFTER)
    above = log.search_all(TEST_HEADING, start, position)
    below = log.search(TEST_HEADING, position, end)
    return above[-1].start() if above else start, below.start() if below else end


def read_setup(log: Log, position: int, start: int, end: int) -> LoggedSetup:
    second_order = log.search(
        r"in gradgradcheck|(?<!def )gradgradcheck\(|_gradgrad|bwgrad|check_double_backward", start, position
    )
    device = "cuda" if log.search(_GPU, start, end) else "cpu" if log.search(_CPU, start, end) else None
    return LoggedSetup(
        check="gradgradcheck" if second_order else "gradcheck",
        settings=_settings(log, position, start, end),
        dtype=_dtype(log, position, start),
        device=device,
        function=_function(log, start, end),
        shapes=_shapes(log, start, end),
        example=_example(log, start, end),
    )


def plausible_settings(settings: dict[str, float]) -> dict[str, float]:
    """Returns the settings that a check could really have had, in their usual order."""
    return {
        name: value
        for name in SETTING_NAMES
        if math.isfinite(value := settings.get(name, math.nan))
        and (value > 0 if name == "eps" else value >= 0)
    }


def _settings(log: Log, position: int, start: int, end: int) -> dict[str, float]:
    # The value nearest above the message wins, and what the message itself states wins over that.
    settings = _settings_in(log, start, position)
    if not settings and (call := log.search(r"gradcheck\(", position, end)):
        is_next_traceback = log.search("traceback", position, call.start())
        settings = {} if is_next_traceback else _settings_in(log, call.start(), min(end, call.end() + 200))
    if log.words.startswith("check_backward failed", position):
        settings |= _settings_in(log, position, position + 90)
    if stated := log.search(rf"tolerance for nondeterminism was ({NUMBER})", position, position + 400):
        settings["nondet_tol"] = float(stated[1])
    return plausible_settings(settings)


def _settings_in(log: Log, start: int, end: int) -> dict[str, float]:
    return {
        _SETTING_SPELLINGS[found[1]]: float(found[2])
        for found in log.search_all(_SETTING, start, end)[-40:]
        if not _ANOTHER_CALL.search(log.words[max(found.start() - 200, 0) : found.start()])
    }


def _dtype(log: Log, position: int, start: int) -> str | None:
    """Returns the dtype that the text above names, if it names just one."""
    named = {DTYPES[found[1] or found[2]] for found in log.search_all(_DTYPE, start, position)}
    return named.pop() if len(named) == 1 else None


def _function(log: Log, start: int, end: int) -> str | None:
    for call in log.search_all(r"gradcheck\( ?([a-z_][a-z0-9_.]{0,60}),", start, end):
        if call[1] not in ("fn", "func", "new_func", "f"):
            return log.as_written(*call.span(1))
    return None


def _shapes(log: Log, start: int, end: int) -> tuple[tuple[int, ...], ...]:
    for pattern in _SHAPES:
        found = log.search_all(pattern, start, end)[:_MAX_SHAPES]
        shapes = tuple(tuple(int(extent) for extent in shape[1].split(",")) for shape in found)
        if shapes:
            return shapes
    return ()


def _example(log: Log, start: int, end: int) -> dict[str, str]:
    headings = log.search_all(r"(?:falsifying|trying) example: \w{1,120}\(", start, end)
    if not headings:
        return {}
    opening = headings[-1].end()
    closing = log.search(r"\)(?: |$)", opening, opening + 1500)
    drawn = log.search_all(
        rf"(?<=[ (])([a-z_][a-z0-9_]{{0,40}})=({NUMBER}|true|false)(?=[,)])",
        opening,
        closing.end() if closing else opening + 1500,
    )
    return {log.as_written(*found.span(1)): log.as_written(*found.span(2)) for found in drawn}

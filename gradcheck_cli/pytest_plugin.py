"""pytest --gradcheck-doctor. Every pytest run loads this file, so it imports the rest only when asked."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import math

import pytest

_MARKER = (
    "gradcheck_doctor(allow, modes, explore, budget, max_error, skip): "
    "set these options of gradcheck-doctor for this test, or leave it out with skip=True."
)


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"give a positive number of seconds, not {text!r}")


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("gradcheck-doctor")
    group.addoption(
        "--gradcheck-doctor",
        action="store_true",
        help="Add a diagnosis to the report of each test whose gradcheck or kernel fails.",
    )
    group.addoption(
        "--gradcheck-doctor-all",
        action="store_true",
        help="Diagnose passing tests too, and fail one that hides a defect.",
    )
    group.addoption(
        "--gradcheck-doctor-strength",
        action="store_true",
        help="Run each kernel test again with planted errors, and say how large a one it misses.",
    )
    group.addoption(
        "--gradcheck-doctor-max-error",
        metavar="E",
        help="The relative error that an output or a gradient may have on purpose.",
    )
    group.addoption(
        "--gradcheck-doctor-allow-harmless",
        action="store_true",
        help="Let a failing check pass when its gradient is shown to be right.",
    )
    group.addoption(
        "--gradcheck-doctor-budget",
        type=_seconds,
        metavar="SECONDS",
        help="How long the whole diagnosis of one check may take.",
    )
    group.addoption(
        "--gradcheck-doctor-allow",
        action="append",
        metavar="LIST",
        help="Rules that the ops break on purpose: such as in-place, surrogate or RULE:NAME.",
    )
    group.addoption(
        "--gradcheck-doctor-modes",
        action="append",
        metavar="LIST",
        help="Also examine forward, vmap, compile, autocast, checkpoint or stream; or all.",
    )
    group.addoption(
        "--gradcheck-doctor-explore",
        action="store_true",
        help="Also try nearby sizes, hard values and autotune configs.",
    )
    group.addoption(
        "--gradcheck-doctor-json",
        metavar="FILE",
        help="Write the diagnoses as JSON, for a baseline or for gradcheck-doctor report.",
    )
    group.addoption(
        "--gradcheck-doctor-baseline",
        metavar="REPORT",
        help="A file that --gradcheck-doctor-json wrote. Its findings are shown, and fail no test.",
    )


def _is_asked(options: argparse.Namespace) -> bool:
    return any(value for name, value in vars(options).items() if name.startswith("gradcheck_doctor"))


def _hook_torch() -> None:
    with contextlib.suppress(Exception):  # the first test tries again, and reports it
        importlib.import_module("gradcheck_cli.tape.hooks").install()


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """A conftest may import kernels, whose aliases and compiled functions only an earlier hook can follow."""
    if _is_asked(early_config.known_args_namespace):
        from gradcheck_cli.system.after_import import after_import

        after_import("torch", _hook_torch)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", _MARKER)
    if _is_asked(config.option):
        from gradcheck_cli.system.launching import NEEDS_FORK, can_fork

        if not can_fork():
            raise pytest.UsageError(NEEDS_FORK)
        from gradcheck_cli.capture.plugin.plugin import Plugin

        config.pluginmanager.register(Plugin(config), "gradcheck-doctor-active")

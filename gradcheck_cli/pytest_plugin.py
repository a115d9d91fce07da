"""pytest --gradcheck-doctor. Every pytest run loads this file, so it imports the rest only when asked."""

from __future__ import annotations

import argparse
import contextlib
import math

import pytest

_MARKER = (
    "gradcheck_doctor(allow, modes, explore, budget, skip): "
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
        help="Add a diagnosis to the report of each test whose gradcheck or gradgradcheck fails.",
    )
    group.addoption(
        "--gradcheck-doctor-all",
        action="store_true",
        help="Diagnose passing checks too, and fail a test whose check hides a defect.",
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
        help="Rules that the ops break on purpose: in-place or surrogate.",
    )
    group.addoption(
        "--gradcheck-doctor-modes",
        action="append",
        metavar="LIST",
        help="Also examine forward, vmap, compile, autocast or checkpoint; or all.",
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


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", _MARKER)
    asked = any(value for name, value in vars(config.option).items() if name.startswith("gradcheck_doctor"))
    if asked:
        from gradcheck_cli.launching import NEEDS_FORK, can_fork

        if not can_fork():
            raise pytest.UsageError(NEEDS_FORK)
        from gradcheck_cli.capture.testing.plugin import Plugin

        config.pluginmanager.register(Plugin(config), "gradcheck-doctor-active")

"""pytest --gradcheck-doctor. Every pytest run loads this file, so it imports the rest only when asked."""

from __future__ import annotations

import argparse
import contextlib
import math

import pytest

# The plugin that drives a test's rerun has this name.
_RERUN = "gradcheck-doctor-rerun"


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


def pytest_configure(config: pytest.Config) -> None:
    probe_passing = config.getoption("gradcheck_doctor_all")
    allow_harmless = config.getoption("gradcheck_doctor_allow_harmless")
    budget = config.getoption("gradcheck_doctor_budget")
    asked = config.getoption("gradcheck_doctor") or probe_passing or allow_harmless or budget
    if asked and not config.pluginmanager.has_plugin(_RERUN):
        from gradcheck_cli.capture.testing.plugin import Plugin
        from gradcheck_cli.options import PlanOptions

        config.pluginmanager.register(
            Plugin(config, probe_passing, allow_harmless, PlanOptions(budget=budget)),
            "gradcheck-doctor-active",
        )

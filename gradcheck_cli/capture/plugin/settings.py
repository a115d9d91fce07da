"""What pytest's command line asks of the plugin, and what a test's markers change."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from typing import Any

import pytest

from gradcheck_cli.capture.diagnoses import Diagnoses
from gradcheck_cli.capture.plugin.time_limit import TimeLimit
from gradcheck_cli.plans.options import PlanOptions
from gradcheck_cli.plans.plan import OpPlan
from gradcheck_cli.report import json_format
from gradcheck_cli.report.files import OutputFiles
from gradcheck_cli.results.baseline import Baseline
from gradcheck_cli.results.model import OpResult
from gradcheck_cli.results.phrases import listed

_FLAG = "--gradcheck-doctor-"
_MARKER = "gradcheck_doctor"
_KEYWORDS = [*(member.name for member in fields(PlanOptions)), "max_error", "skip"]


@dataclass(frozen=True)
class Settings:
    probe_passing: bool
    allow_harmless: bool
    strength: bool
    verbose: bool
    max_error: float
    options: PlanOptions
    files: OutputFiles
    baseline: list[OpResult] | None

    @classmethod
    def read(cls, config: pytest.Config) -> Settings:
        """Reads the command line. Raises pytest's UsageError for a bad name or file, before any test runs."""

        def given(name: str) -> Any:
            return config.getoption(_FLAG + name)

        json, baseline = (
            config.invocation_params.dir / given(name) if given(name) else None
            for name in ("json", "baseline")
        )
        try:
            budget = _as_number(given("budget"))
            options = PlanOptions.read(given("allow"), given("modes"), given("explore"), budget)
            max_error = _read_max_error(given("max-error") or OpPlan.max_error, "max-error")
            known = json_format.read(baseline).run.ops if baseline else None
        except ValueError as error:
            raise pytest.UsageError(f"{_FLAG}{error}") from None
        except json_format.UnreadableReport as error:
            raise pytest.UsageError(f"{_FLAG}baseline: {error}") from None
        files = OutputFiles({f"{_FLAG}json": json}, {baseline: f"{_FLAG}baseline"} if baseline else {})
        if files.problems:
            raise pytest.UsageError(*files.problems)
        switches = given("all"), given("allow-harmless"), given("strength"), config.getoption("verbose") > 0
        return cls(*switches, max_error, options, files, known)

    @property
    def may_fail_passing(self) -> bool:
        """Whether a test that passes can be diagnosed, and fail of what that finds."""
        return self.probe_passing or self.baseline is not None

    def options_of(self, item: pytest.Item) -> tuple[PlanOptions, float] | None:
        """Returns the test's options and max_error, or None to leave it out. Raises ValueError."""
        given: dict[str, Any] = {}
        for marker in reversed(list(item.iter_markers(_MARKER))):  # the nearest has the last word
            if wrong := [*marker.args, *sorted(marker.kwargs.keys() - _KEYWORDS)]:
                raise ValueError(f"it takes the keywords {listed(_KEYWORDS)}, not {wrong[0]!r}")
            given.update(marker.kwargs)
        if given.pop("skip", False):
            return None
        max_error = _read_max_error(given.pop("max_error", self.max_error), "max_error")
        own = PlanOptions.read(**given)
        return replace(self.options, **{name: getattr(own, name) for name in given}), max_error


@dataclass(frozen=True)
class PluginState:
    """What all the tests of one pytest process share."""

    settings: Settings
    diagnoses: Diagnoses
    time_limit: TimeLimit
    baseline: Baseline


def _as_number(given: Any) -> Any:
    """Returns it as a float, or as it is for the caller to refuse."""
    with suppress(TypeError, ValueError):
        return float(given)
    return given


def _read_max_error(given: Any, key: str) -> float:
    if isinstance(number := _as_number(given), float) and 0 <= number < math.inf:
        return number
    raise ValueError(f"{key}: give a relative error such as 1e-3, not {given!r}")

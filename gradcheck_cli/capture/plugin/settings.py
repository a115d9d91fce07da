"""What pytest's command line asks of the plugin, and what a test's markers change."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import pytest

from gradcheck_cli.plans.options import PlanOptions
from gradcheck_cli.plans.plan import OpPlan
from gradcheck_cli.report import files, json_format
from gradcheck_cli.results.model import OpResult

_FLAG = "--gradcheck-doctor-"
_MARKER = "gradcheck_doctor"
_OPTIONS = [member.name for member in fields(PlanOptions)]


@dataclass(frozen=True)
class Settings:
    probe_passing: bool
    allow_harmless: bool
    strength: bool
    max_error: float
    options: PlanOptions
    json: Path | None
    baseline: list[OpResult] | None

    @classmethod
    def read(cls, config: pytest.Config) -> Settings:
        """Raises pytest's UsageError for a bad name or file, before any test has run."""
        json, baseline = (
            config.invocation_params.dir / given if (given := config.getoption(_FLAG + name)) else None
            for name in ("json", "baseline")
        )
        try:
            options = PlanOptions.read(**{name: config.getoption(_FLAG + name) for name in _OPTIONS})
            max_error = _read_max_error(
                config.getoption(_FLAG + "max-error") or OpPlan.max_error, "max-error"
            )
            known = json_format.read(baseline).run.ops if baseline else None
            if json:
                files.check_writable(json)
        except ValueError as error:
            raise pytest.UsageError(f"{_FLAG}{error}") from None
        except json_format.UnreadableReport as error:
            raise pytest.UsageError(f"{_FLAG}baseline: {error}") from None
        except OSError as error:
            raise pytest.UsageError(cannot_write(json, error)) from None
        if json and baseline and json.resolve() == baseline.resolve():
            raise pytest.UsageError(f"{_FLAG}json: {json} is already taken by {_FLAG}baseline")
        return cls(
            config.getoption(_FLAG + "all"),
            config.getoption(_FLAG + "allow-harmless"),
            config.getoption(_FLAG + "strength"),
            max_error,
            options,
            json,
            known,
        )

    def options_of(self, item: pytest.Item) -> tuple[PlanOptions, float] | None:
        """Returns the test's options and max_error, or None to leave it out. Raises ValueError."""
        given: dict[str, Any] = {}
        for marker in reversed(list(item.iter_markers(_MARKER))):  # the nearest has the last word
            if marker.args or marker.kwargs.keys() - {*_OPTIONS, "max_error", "skip"}:
                wrong = [*marker.args, *sorted(marker.kwargs.keys() - {*_OPTIONS, "max_error", "skip"})][0]
                raise ValueError(
                    f"it takes the keywords {', '.join(_OPTIONS)}, max_error and skip, not {wrong!r}"
                )
            given.update(marker.kwargs)
        if given.pop("skip", False):
            return None
        max_error = _read_max_error(given.pop("max_error", self.max_error), "max_error")
        own = PlanOptions.read(**given)
        return replace(self.options, **{name: getattr(own, name) for name in given}), max_error


def _read_max_error(given: Any, key: str) -> float:
    with suppress(TypeError, ValueError):
        if 0 <= float(given) < math.inf:
            return float(given)
    raise ValueError(f"{key}: give a relative error such as 1e-3, not {given!r}")


def cannot_write(path: Path | None, error: OSError) -> str:
    return f"{_FLAG}json: cannot write {path}: {error.strerror}"

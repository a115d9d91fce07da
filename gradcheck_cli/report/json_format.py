"""The JSON report: strict JSON that reads back whole."""

from __future__ import annotations

import functools
import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from gradcheck_cli.report.document import Report
from gradcheck_cli.results.gate import expect_met

if TYPE_CHECKING:
    from pydantic import TypeAdapter

SCHEMA = 1
MOST_BYTES = 100_000_000  # three times what a run at its limit of trials writes


class UnreadableReport(Exception):
    """The message says what is wrong with it."""


def render(report: Report) -> str:
    document = {
        "schema": SCHEMA,
        "exit_code": int(report.exit_code),
        "interrupted": report.run.interrupted,
        "shard": asdict(report.shard) if report.shard else None,
        "baseline": asdict(report.unmatched) if report.unmatched else None,
        "environment": report.run.environment,
        "ops": [asdict(op) | {"expect_met": expect_met(op)} for op in report.run.ops],
    }
    # What JSON cannot hold, such as a complex parameter or an infinite tolerance, becomes a string.
    strict = json.loads(json.dumps(document, default=str), parse_constant=lambda name: str(float(name)))
    # The same JSON, in which a CI runner that reads stdout finds no command.
    return json.dumps(strict, indent=2).replace("##[", r"##\u005b") + "\n"


def read(path: Path) -> Report:
    """Reads a report of this schema, ignoring keys that a later release added."""
    try:
        with path.open("rb") as stream:
            data = stream.read(MOST_BYTES + 1)
        if len(data) > MOST_BYTES:
            raise UnreadableReport(f"larger than the limit of {MOST_BYTES:,} bytes for a report")
        return parse(data)
    except (OSError, UnreadableReport) as error:
        raise UnreadableReport(f"{path}: {getattr(error, 'strerror', error)}") from error


def parse(text: str | bytes) -> Report:
    from pydantic import ValidationError

    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UnreadableReport(f"not a JSON report: {error}") from error
    schema = document.get("schema") if isinstance(document, dict) else None
    if isinstance(schema, int) and schema > SCHEMA:
        advice = "Upgrade gradcheck-doctor."
        raise UnreadableReport(f"has schema {schema}, but this release reads schema {SCHEMA}. {advice}")
    if schema != SCHEMA or "ops" not in document:
        raise UnreadableReport("not a report from `gradcheck-doctor run --json`")
    document.setdefault("interrupted", document.get("exit_code") == 130)
    try:
        return _validator().validate_python({"run": document, "shard": document.get("shard")})
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"])).removeprefix("run.")
        raise UnreadableReport(f"damaged report: {key}: {first['msg']}") from error


@functools.cache
def _validator() -> TypeAdapter[Report]:
    """Only reading needs pydantic, which is slow to import. Under pytest, each test's result is read."""
    from pydantic import TypeAdapter

    return TypeAdapter(Report)

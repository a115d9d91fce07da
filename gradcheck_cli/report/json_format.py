"""The JSON report: strict JSON that reads back whole."""

from __future__ import annotations

import functools
import json
import math
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gradcheck_cli.report.document import Report
from gradcheck_cli.results.gate import expect_met

if TYPE_CHECKING:
    from pydantic import TypeAdapter

SCHEMA = 1
MOST_BYTES = 100_000_000  # three times what a run at its limit of trials writes


class UnreadableReport(Exception):
    """The message names the file and what is wrong with it."""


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
    text = json.dumps(_strict(document), indent=2, allow_nan=False)
    # The same JSON, in which a CI runner that reads stdout finds no command.
    return text.replace("##[", r"##\u005b") + "\n"


def _strict(value: Any) -> Any:
    """What JSON cannot hold, such as an infinite tolerance or a complex parameter, becomes a string."""
    if isinstance(value, dict):
        return {str(key): _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    if value is None or isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return str(value)


def read(path: Path) -> Report:
    """Reads a report of this schema, ignoring keys that a later release added."""
    return _parse(_load(path), path)


def parse(text: str) -> Report:
    """Reads what `render` returned, as from another process."""
    return _parse(json.loads(text), "a report")


@functools.cache
def _validator() -> TypeAdapter[Report]:
    """Only reading needs pydantic, which is slow to import. Under pytest, each test's result is read."""
    from pydantic import TypeAdapter

    return TypeAdapter(Report)


def _parse(document: dict[str, Any], path: Path | str) -> Report:
    from pydantic import ValidationError

    document.setdefault("interrupted", document.get("exit_code") == 130)
    try:
        return _validator().validate_python({"run": document, "shard": document.get("shard")})
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(str(part) for part in first["loc"]).removeprefix("run.")
        raise UnreadableReport(f"{path}: damaged report: {key}: {first['msg']}") from error


def _load(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as stream:
            data = stream.read(MOST_BYTES + 1)
        if len(data) > MOST_BYTES:
            raise UnreadableReport(f"{path}: larger than the limit of {MOST_BYTES:,} bytes for a report")
        document = json.loads(data)
    except OSError as error:
        raise UnreadableReport(f"{path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise UnreadableReport(f"{path}: not a JSON report: {error}") from error
    schema = document.get("schema") if isinstance(document, dict) else None
    if isinstance(schema, int) and schema > SCHEMA:
        raise UnreadableReport(
            f"{path}: has schema {schema}, but this release reads schema {SCHEMA}. Upgrade gradcheck-doctor."
        )
    if schema != SCHEMA or "ops" not in document:
        raise UnreadableReport(f"{path}: not a report from `gradcheck-doctor run --json`")
    return dict(document)

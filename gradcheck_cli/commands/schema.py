"""gradcheck-doctor schema"""

from __future__ import annotations

import json

from gradcheck_cli.report.text import make_console


def schema() -> None:
    """Print the JSON Schema of a spec, for editors."""
    from gradcheck_cli.spec.editors import json_schema

    make_console().out(json.dumps(json_schema(), indent=2))

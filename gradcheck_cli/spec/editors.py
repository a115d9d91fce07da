"""The spec's JSON Schema, which gives editors their completion and hints."""

from __future__ import annotations

from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from gradcheck_cli.spec import limits
from gradcheck_cli.spec.schema import Defaults, Op, Range, Section, Spec, Tensor


class _ForEditors(GenerateJsonSchema):
    """Leaves out the titles and nulls that would crowd an editor's hints."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def nullable_schema(self, schema: Any) -> dict[str, Any]:
        return self.generate_inner(schema["schema"])


def _definition(section: type[Section], **extra: Any) -> dict[str, Any]:
    schema = section.model_json_schema(schema_generator=_ForEditors)
    for key in schema["properties"].values():
        if key["default"] is None:
            del key["default"]
    return schema | extra


def json_schema() -> dict[str, Any]:
    """Returns the schema for editors. `load_specs` also checks what it cannot, such as that files exist."""

    def holding(name: str) -> dict[str, Any]:
        return {"items": {"$ref": f"#/$defs/{name}"}, "additionalProperties": {"$ref": f"#/$defs/{name}"}}

    defaults = _definition(Defaults)
    for key in ("inputs", "kwargs", "constructor"):
        defaults["properties"][key] |= holding("Argument")
    defaults["properties"]["params"]["additionalProperties"] = {
        "if": {"type": "object", "anyOf": [{"required": ["min"]}, {"required": ["max"]}]},
        "then": _definition(Range, required=["min", "max"]),
    }
    op = _definition(Op, required=["name"])
    op["properties"] |= {key: {"$ref": f"#/$defs/Defaults/properties/{key}"} for key in Defaults.model_fields}
    tensor_keys = [
        {"required": [key], "properties": {key: {"not": {"type": "object"}}}} for key in ("shape", "values")
    ]
    argument = {
        "if": {"type": "object", "anyOf": tensor_keys},
        "then": _definition(Tensor),
        "else": {
            "properties": {"literal": {"description": "A value to pass as it is."}},
            **holding("Argument"),
        },
    }
    spec = _definition(Spec, required=["ops"], patternProperties={"^x-": {}})
    spec["properties"]["defaults"] |= {"$ref": "#/$defs/Defaults"}
    spec["properties"]["ops"] |= {"type": "array", "minItems": 1, "maxItems": limits.OPS, "items": op}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        **spec,
        "$defs": {"Defaults": defaults, "Argument": argument},
    }

"""Reads unquoted YAML values as a Python programmer means them.

YAML 1.1, which PyYAML follows, makes 1e-3 text, 010 eight and 1:30 ninety.
"""

from __future__ import annotations

import re
from typing import Any

_NULLS = ("", "~", "null", "Null", "NULL", "None")
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_DIGITS = r"[0-9]+(_[0-9]+)*"
_INTEGER = re.compile(rf"[-+]?{_DIGITS}")
_PREFIXED = re.compile(r"[-+]?0(x(_?[0-9a-f])+|o(_?[0-7])+|b(_?[01])+)", re.IGNORECASE)
_FLOAT = re.compile(rf"[-+]?({_DIGITS}(\.({_DIGITS})?)?|\.{_DIGITS})(e[-+]?[0-9]+)?", re.IGNORECASE)
_NON_FINITE = re.compile(r"[-+]?\.?(inf|nan)", re.IGNORECASE)
_LONGEST_NUMBER = 400


def read_scalar(text: str) -> Any:
    if text in _NULLS:
        return None
    if len(text) > _LONGEST_NUMBER:
        return text
    if _INTEGER.fullmatch(text):
        return int(text)
    if _PREFIXED.fullmatch(text):
        return int(text, 0)
    if _FLOAT.fullmatch(text):
        return float(text)
    if _NON_FINITE.fullmatch(text):
        return float(text.replace(".", ""))
    return _BOOLEANS.get(text.lower(), text)

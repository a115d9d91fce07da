"""How a worker finds an op and makes its inputs: plain, picklable data with absolute paths.

A target is written `file.py:attr`, `package.module:attr`, or as one of a registered operator's spellings.
"""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gradcheck_cli.plans.plan import OpSource
from gradcheck_cli.results.quoting import closest, show

OPERATORS = "torch.ops."
_DOTTED = r"[^\W\d]\w*(?:\.\w+)*"
_FILE_SUFFIXES = (".py", ".so", ".dylib", ".dll")
_SYMBOL = re.compile(rf"(?:(?P<origin>.+?) *::? *)?(?P<attribute>{_DOTTED})")
_OPERATOR = re.compile(r"(?P<origin>.+:)?(?:torch\.ops\.)?(?P<namespace>\w+)::(?P<name>[\w.]+)")


@dataclass(frozen=True)
class Symbol:
    """Something to import, such as `ops.py:Warp.apply`."""

    origin: Path | str | None  # a file or a module; None if `attribute` starts with its module
    attribute: str

    def __str__(self) -> str:
        return f"{self.origin}:{self.attribute}" if self.origin else self.attribute


@dataclass(frozen=True)
class DtypeArgument:
    """An argument that is a torch.dtype."""

    name: str


@dataclass(frozen=True)
class Arguments:
    """Lists and dicts whose leaves are a TensorSpec, a Formula, a DtypeArgument or a plain value."""

    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class TargetSource(OpSource):
    target: Symbol
    arguments: Arguments = field(default_factory=Arguments)
    names: tuple[str, ...] | None = None  # of the positional arguments, where the spec gives them
    factory: Symbol | None = None  # makes the positional arguments
    constructor: Arguments | None = None  # the op is what the target returns for these
    reference: Symbol | None = None
    import_roots: tuple[Path, ...] = ()


@dataclass(frozen=True)
class KernelSource(OpSource):
    name: str
    fault: str | None = None


def parse_symbol(text: str, folder: Path) -> Symbol:
    """Reads a symbol whose path starts from `folder`. Raises ValueError with a message for the user."""
    spelt = text.strip()
    if operator := _OPERATOR.fullmatch(spelt):
        spelt = f"{operator['origin'] or ''}{OPERATORS}{operator['namespace']}.{operator['name']}"
    match = _SYMBOL.fullmatch(spelt)
    if match is None or spelt.endswith(".py"):
        raise _malformed(text)
    origin, attribute = match["origin"], match["attribute"]
    if origin is None:
        if "." not in attribute or ".py." in attribute:
            raise _malformed(text)
        return Symbol(None, attribute)
    if origin.endswith(_FILE_SUFFIXES):
        return Symbol(_existing_file(origin, folder), attribute)
    if not re.fullmatch(_DOTTED, origin):
        raise _malformed(text)
    if f"{origin}.{attribute}".startswith(OPERATORS):
        return Symbol(None, f"{origin}.{attribute}")
    return Symbol(origin, attribute)


def _malformed(text: str) -> ValueError:
    return ValueError(f"{show(text)} is not of the form file.py:name or package.module:name")


def _existing_file(written: str, folder: Path) -> Path:
    # The os.path functions answer where pathlib's raise: for an unknown ~user, or a name that is too long.
    relative = Path(os.path.expanduser(written.replace("\\", "/")))  # noqa: PTH111
    path = folder / relative
    if os.path.isfile(path):  # noqa: PTH113
        return path.resolve()
    message = f"no file {show(written)} in {folder}" if not relative.is_absolute() else f"no file {path}"
    if os.path.isfile(relative):  # noqa: PTH113
        meant = os.path.relpath(relative, folder)
        raise ValueError(f"{message}; paths start from the spec's folder, so did you mean {meant!r}?")
    siblings = path.parent.glob(f"*{path.suffix}") if os.path.isdir(path.parent) else ()  # noqa: PTH112
    if name := closest(path.stem, (sibling.stem for sibling in siblings)):
        message += f"; did you mean {str(relative.with_stem(name))!r}?"
    raise ValueError(message)

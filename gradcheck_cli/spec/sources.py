"""How a worker finds an op and makes its inputs: plain, picklable data with absolute paths."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gradcheck_cli.plans.plan import OpSource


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

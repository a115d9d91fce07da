"""Compiled functions that call backward themselves, so that their losses never come out of them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from gradcheck_cli.ops.reach import HoldsUsersCode
from gradcheck_cli.tape.entries import Call
from gradcheck_cli.torch_internals import graph


@dataclass
class CompiledRegion:
    """A compiled function while it runs."""

    call: Call
    given: list[Tensor]
    backwards: int = 0  # that it has called so far
    start: int = field(default_factory=graph.next_position)  # of its first node


class _Reached(BaseException):
    """Carries the losses out, past any handler of the script's."""


@dataclass
class UntilBackward(HoldsUsersCode):
    """Runs a function as far as one of its backward calls, and returns the losses. No backward is made."""

    function: Callable[..., Any]
    earlier: int  # backward calls before that one

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        met: list[Any] = []

        def backward(run: Any, roots: Any, *more: Any, **options: Any) -> Any:
            if not options.get("accumulate_grad"):
                return run(roots, *more, **options)
            met.append(roots)
            if len(met) > self.earlier:
                raise _Reached
            return None

        undo = graph.surround_backward(backward)
        try:
            self.function(*args, **kwargs)
        except _Reached:
            return met[-1]
        finally:
            undo()
        raise RuntimeError("the function did not call backward again")

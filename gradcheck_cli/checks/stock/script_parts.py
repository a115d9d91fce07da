"""torch's own check, and what else may stop an op."""

from __future__ import annotations

import faulthandler
import traceback
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from gradcheck_cli.checks.script_parts import Case, Named
from gradcheck_cli.ops.sparse import with_dense_gradients
from gradcheck_cli.ops.under_test import draw_cotangents


def by_position(case: Case) -> Callable[..., Sequence[Tensor]]:
    return lambda *tensors: case.call(dict(zip(case.tensors, tensors, strict=True)))


def for_stock(case: Case, checked: bool) -> Case:
    """Returns the op on its sparse inputs themselves, with dense outputs and dense inputs' gradients."""
    given = case.stand_ins.as_given(list(case.tensors.values()), checked=checked)
    return Case(
        lambda tensors: by_position(case)(*with_dense_gradients(list(tensors.values()))),
        dict(zip(case.tensors, given, strict=True)),
    )


def gradcheck(case: Case, **settings: float) -> None:
    torch.autograd.gradcheck(by_position(case), tuple(case.copies().values()), **settings)  # type: ignore[arg-type]


def gradgradcheck(case: Case, seed: int, **settings: float) -> None:
    cotangents = draw_cotangents([out for out in case.call(case.copies()) if out.requires_grad], seed)
    inputs = tuple(case.copies().values())
    torch.autograd.gradgradcheck(by_position(case), inputs, tuple(cotangents), **settings)  # type: ignore[arg-type]


def with_deadline(case: Case, seconds: float) -> Case:
    """Returns the op with a time limit. A forward and backward that overrun print the stack and exit."""

    def call(tensors: Named) -> Sequence[Tensor]:
        faulthandler.dump_traceback_later(seconds, exit=True)
        return case.call(tensors)

    return case._replace(call=call)


def raises(action: Callable[[], object]) -> str | None:
    try:
        action()
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        return f"{type(error).__name__}: {next(iter(str(error).splitlines()), '')}"
    return None

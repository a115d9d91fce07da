"""Takes over torch's gradcheck and gradgradcheck.

Their code is swapped, not their names, which also catches those who imported them earlier.
"""

from __future__ import annotations

import functools
import importlib
import inspect
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any, get_args

from torch import Tensor

from gradcheck_cli.ops.flat_op import Slot
from gradcheck_cli.results.model import StockCheck
from gradcheck_cli.tape import hooks

_MODULE = importlib.import_module("torch.autograd.gradcheck")
_thread = threading.local()


def _copy(function: FunctionType) -> FunctionType:
    twin = FunctionType(function.__code__, function.__globals__, None, function.__defaults__)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


_PUBLIC: dict[StockCheck, Any] = {
    stock_check: inspect.unwrap(getattr(_MODULE, stock_check)) for stock_check in get_args(StockCheck)
}
_STOCK = {stock_check: _copy(function) for stock_check, function in _PUBLIC.items()}


@dataclass(frozen=True)
class LiveCall:
    """A gradcheck call with the user's own function and tensors."""

    stock_check: StockCheck
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    options: dict[str, Any]  # every other parameter of the stock check, defaults included
    # The rest is what we check beside the user's own check: nested tensors, and in `diagnose` the modules.
    parameters: dict[str, Tensor] = field(default_factory=dict)  # checked beside the arguments, by name
    idle: tuple[Tensor, ...] = ()  # the parameters of modules that the call never uses
    reference: Callable[..., Any] | None = None
    nested: dict[Slot, Tensor] = field(default_factory=dict)  # inside the arguments, and checked too

    @classmethod
    def bind(cls, stock_check: StockCheck, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> LiveCall:
        """Returns the call that these arguments make. Raises TypeError if torch would refuse them."""
        bound = inspect.signature(_STOCK[stock_check]).bind(*args, **kwargs)
        bound.apply_defaults()
        options = dict(bound.arguments)
        function, inputs = options.pop("func"), options.pop("inputs")
        return cls(
            stock_check, function, tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,), options
        )

    @property
    def tensors(self) -> list[Tensor]:
        """The inputs: each distinct argument that is itself a tensor, the nested ones, the parameters."""
        values = (*self.arguments, *self.nested.values(), *self.parameters.values())
        return list({id(value): value for value in values if isinstance(value, Tensor)}.values())

    @property
    def constants(self) -> list[Any]:
        """The arguments, with None in place of each tensor."""
        return [None if isinstance(value, Tensor) else value for value in self.arguments]

    def run_stock(self, **overrides: Any) -> bool:
        """Runs torch's own check, with `overrides` in place of those options."""
        __tracebackhide__ = True
        with unwatched():
            return bool(_STOCK[self.stock_check](self.function, self.arguments, **self.options | overrides))


@contextmanager
def unwatched() -> Iterator[None]:
    """Sends the checks made inside straight to torch, such as the gradcheck within a gradgradcheck.

    No tape records what happens inside.
    """
    before, _thread.unwatched = getattr(_thread, "unwatched", False), True
    try:
        with hooks.paused():
            yield
    finally:
        _thread.unwatched = before


@contextmanager
def intercepting(handle: Callable[[LiveCall], bool]) -> Iterator[None]:
    """Sends each gradcheck and gradgradcheck call of this process to `handle`, which gives its answer."""
    process = os.getpid()

    def dispatch(stock_check: StockCheck, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if getattr(_thread, "unwatched", False) or os.getpid() != process:
            return _STOCK[stock_check](*args, **kwargs)
        with hooks.paused():
            return handle(LiveCall.bind(stock_check, args, kwargs))

    undo = [(each, each.__code__, each.__kwdefaults__, dict(vars(each))) for each in _PUBLIC.values()]
    for stock_check, function in _PUBLIC.items():
        function.__wrapped__ = _STOCK[stock_check]  # keeps its signature
        function.__kwdefaults__ = {"_dispatch": functools.partial(dispatch, stock_check)}
        function.__code__ = _trampoline.__code__
    try:
        yield
    finally:
        for function, *before in undo:
            function.__code__, function.__kwdefaults__, function.__dict__ = before


def _trampoline(*args: Any, _dispatch: Callable[..., Any], **kwargs: Any) -> Any:
    """The code that torch's functions get. It runs with their globals, so it finds us in a default."""
    __tracebackhide__ = True
    return _dispatch(*args, **kwargs)

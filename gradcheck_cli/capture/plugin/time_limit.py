"""Stops pytest-timeout's clock while we work, since its limit is for the test."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import Any

import pytest


class TimeLimit:
    """A plugin that follows pytest-timeout's timer through that one's own hooks, whatever its method."""

    def __init__(self) -> None:
        self._running: tuple[pytest.Item, Any, float] | None = None  # the test, its settings, the deadline

    @pytest.hookimpl(hookwrapper=True, optionalhook=True)
    def pytest_timeout_set_timer(self, item: pytest.Item, settings: Any) -> Generator[None, Any, None]:
        self._running = item, settings, time.monotonic() + settings.timeout
        yield

    @pytest.hookimpl(hookwrapper=True, optionalhook=True)
    def pytest_timeout_cancel_timer(self) -> Generator[None, Any, None]:
        self._running = None
        yield

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Cancels the timer, and afterwards sets it again with the time that was left."""
        # Only the main thread may touch a signal's handler.
        if self._running is None or threading.current_thread() is not threading.main_thread():
            yield
            return
        item, settings, deadline = self._running
        hooks, left = item.config.hook, deadline - time.monotonic()
        hooks.pytest_timeout_cancel_timer(item=item)
        try:
            yield
        finally:
            if left > 0:  # or else it has gone off
                hooks.pytest_timeout_set_timer(
                    item=item, settings=settings._replace(timeout=math.ceil(left * 100) / 100)
                )

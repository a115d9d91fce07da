"""Workers that start CUDA ahead of need. That takes half a second, and an op uses a dozen in turn."""

from __future__ import annotations

import contextlib
import threading
from collections import defaultdict, deque
from concurrent.futures import Future, ThreadPoolExecutor

from gradcheck_cli.evidence.base import HeadStart
from gradcheck_cli.isolation.nursery import Forked, Nursery

_STARTED_FOR_EACH_TAKEN = 2  # so the reserve grows with demand, and a short run wastes few


class Reserve:
    """Its workers have loaded no op yet, so any op can take one, and none is killed in mid-import."""

    def __init__(self, nursery: Nursery, most_per_gpu: int) -> None:
        self._nursery, self._most_per_gpu = nursery, most_per_gpu
        self._lock = threading.Lock()
        self._starter = ThreadPoolExecutor(1)
        self._waiting: dict[int, deque[Future[Forked]]] = defaultdict(deque)

    def _start(self, gpu: int) -> Forked:
        worker = self._nursery.fork()
        with contextlib.suppress(OSError):  # whoever takes a dead worker replaces it
            worker.channel.send(HeadStart(gpu))
        return worker

    def take(self, device: str) -> Forked:
        kind, _, index = device.partition(":")
        if kind != "cuda":
            return self._nursery.fork()
        gpu = int(index or 0)
        with self._lock:
            waiting = self._waiting[gpu]
            oldest = waiting.popleft() if waiting else None
        worker = oldest.result() if oldest else self._nursery.fork()
        with self._lock:
            for _ in range(min(_STARTED_FOR_EACH_TAKEN, self._most_per_gpu - len(waiting))):
                waiting.append(self._starter.submit(self._start, gpu))
        return worker

    def close(self) -> None:
        self._starter.shutdown(cancel_futures=True)
        for waiting in self._waiting.values():
            for future in waiting:
                if not future.cancelled() and not future.exception():
                    self._nursery.end(future.result())

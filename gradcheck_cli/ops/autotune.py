"""Steers Triton's autotuner, which compiles a kernel's configs one after another and takes the fastest."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any
from unittest import mock

from gradcheck_cli.isolation.process import usable_cores
from gradcheck_cli.isolation.pulse import Pulse

_AUTOTUNER = "triton.runtime.autotuner"
_FLOAT64 = "torch.float64"  # as a tuning's key has it


class ForcedConfigs:
    """Makes autotuned kernels run with one of their configs, in place of the fastest."""

    def __init__(self) -> None:
        self.offered: dict[str, list[str]] = {}  # by kernel, in the calls since the last `force`
        self._patch: Any = None

    def force(self, choice: str | None) -> None:
        """`choice` is a config's number, with "@kernel" if only that one takes it. None sets all free."""
        if self._patch:
            self._patch.stop()
        self._patch, self.offered = None, {}
        if choice is None or _AUTOTUNER not in sys.modules:
            return
        tuner_class, (index, _, only) = sys.modules[_AUTOTUNER].Autotuner, choice.partition("@")
        tuned = tuner_class.run

        def run(tuner: Any, *args: Any, **kwargs: Any) -> Any:
            name, everything = tuner.base_fn.__name__, tuner.configs
            if len(everything) > 1 and only in ("", name):
                # A config that the kernel's own rules prune is one that it never runs with.
                tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
                possible = tuner.prune_configs(kwargs)
                self.offered[name] = list(map(str, possible))
                tuner.configs = [possible[int(index) % len(possible)]]
            try:
                return tuned(tuner, *args, **kwargs)
            finally:
                tuner.configs = everything

        self._patch = mock.patch.object(tuner_class, "run", run)
        self._patch.start()


def keep_config_in_float64() -> None:
    """Has a kernel that is tuned in a narrower dtype take that config in float64, which only probes try."""
    if _AUTOTUNER in sys.modules:
        _keep_config_in_float64(sys.modules[_AUTOTUNER])


@functools.cache
def _keep_config_in_float64(autotuner: Any) -> None:
    tuned = autotuner.Autotuner.run

    def run(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        dtypes = (str(getattr(value, "dtype", "")) for value in (*args, *kwargs.values()))
        if len(tuner.configs) > 1 and _FLOAT64 in dtypes:
            tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
            for key, config in list(tuner.cache.items()):
                if _FLOAT64 not in key and config in tuner.prune_configs(kwargs):
                    # Wider numbers may not fit in the shared memory, and then it is tuned after all.
                    with suppress(autotuner.OutOfResources), mock.patch.object(tuner, "configs", [config]):
                        return tuned(tuner, *args, **kwargs)
        return tuned(tuner, *args, **kwargs)

    autotuner.Autotuner.run = run


@contextmanager
def compiling_side_by_side(pulse: Pulse) -> Iterator[None]:
    """Has each tuning begin by compiling all its configs on all cores, where Triton can."""
    triton = sys.modules.get("triton")
    if triton is None or not hasattr(triton, "AsyncCompileMode"):
        yield
        return
    tuner_class = sys.modules[_AUTOTUNER].Autotuner
    measure = tuner_class._bench

    def compile_and_measure(tuner: Any, *args: Any, config: Any, **kwargs: Any) -> Any:
        stage, configs = pulse.stage, tuner.prune_configs(kwargs)
        pulse.enter("load")  # compiling is no hang
        if config == configs[0]:
            # A config that does not compile says so again when its turn comes.
            with (
                suppress(Exception),
                ThreadPoolExecutor(usable_cores()) as threads,
                triton.AsyncCompileMode(threads, ignore_errors=True),
            ):
                for each in configs:
                    tuner.fn.run(*args, **kwargs | each.all_kwargs() | {"warmup": True})
        pulse.enter(stage)
        return measure(tuner, *args, config=config, **kwargs)

    with mock.patch.object(tuner_class, "_bench", compile_and_measure):
        yield

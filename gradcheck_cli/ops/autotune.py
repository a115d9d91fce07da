"""Makes Triton's autotuner take a given config, where it would take whichever is fastest on this GPU."""

from __future__ import annotations

import sys
from typing import Any
from unittest import mock

_AUTOTUNER = "triton.runtime.autotuner"


class ForcedConfigs:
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

"""A kernel is tuned once, with its configs compiled side by side."""

import sys
from contextlib import nullcontext
from types import ModuleType, SimpleNamespace

import pytest
import torch

from gradcheck_cli.isolation.pulse import Pulse
from gradcheck_cli.ops.autotune import compiling_side_by_side, keep_config_in_float64


class OutOfResources(Exception):
    pass


class Config(int):
    def all_kwargs(self):
        return {"block": self}


@pytest.fixture
def tuner(monkeypatch):
    """Stands in for Triton's, and logs each compile and launch. The largest block is the fastest."""

    class Autotuner:
        def __init__(self):
            self.arg_names, self.configs, self.cache, self.log = ["x"], list(map(Config, (1, 2, 4))), {}, []
            self.fn, self.room = SimpleNamespace(run=self.launch), 32

        def launch(self, x, block, warmup=False):
            self.log.append(f"compile {block}" if warmup else block)
            if not warmup and block * x.itemsize > self.room:
                raise OutOfResources

        def prune_configs(self, kwargs):
            return self.configs

        def _bench(self, x, config):
            try:
                return self.launch(x, config) or -config
            except OutOfResources:
                return 0

        def run(self, x):
            if len(self.configs) > 1 and (key := (str(x.dtype),)) not in self.cache:
                self.cache[key] = min(self.configs, key=lambda config: self._bench(x, config=config))
            self.launch(x, self.cache[key] if len(self.configs) > 1 else self.configs[0])

    module = ModuleType("autotuner")
    module.Autotuner, module.OutOfResources = Autotuner, OutOfResources
    monkeypatch.setitem(sys.modules, "triton.runtime.autotuner", module)
    monkeypatch.setitem(
        sys.modules, "triton", SimpleNamespace(AsyncCompileMode=lambda *_, **__: nullcontext())
    )
    return Autotuner()


def test_all_configs_are_compiled_before_the_first_is_timed(tuner):
    with compiling_side_by_side(Pulse()):
        tuner.run(torch.ones(1))
    assert tuner.log == ["compile 1", "compile 2", "compile 4", 1, 2, 4, 4]


@pytest.mark.parametrize(
    ("dtype", "room", "launches"),
    [(torch.float64, 32, [4]), (torch.float64, 16, [4, 1, 2, 4, 2]), (torch.float16, 32, [1, 2, 4, 4])],
    ids=["kept", "too large to keep", "another dtype of the user's"],
)
def test_float64_takes_the_config_of_a_narrower_dtype(tuner, dtype, room, launches):
    keep_config_in_float64()
    tuner.room = room
    tuner.run(torch.ones(1))
    tuner.log.clear()
    tuner.run(torch.ones(1, dtype=dtype))
    assert tuner.log == launches

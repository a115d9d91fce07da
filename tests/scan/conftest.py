import inspect

import pytest
import torch
import torch.utils.checkpoint

from gradcheck_cli.scan.journal import ScanSettings
from gradcheck_cli.scan.live.watcher import Watcher
from gradcheck_cli.supervision.folder import Folder


class Watched:
    """The journal of a training that was watched in this process."""

    def __init__(self, watcher):
        self.journal, self.steps = watcher.scan.journal, watcher.scan.step - 1
        self.ops = {op.name: op for op in self.journal.ops.values()}
        self.findings = [*self.journal.findings, *(f for op in self.ops.values() for f in op.findings)]

    def only(self, label, marked_in):
        """Returns the one finding, which must lie at the line of that code which ends in "# here"."""
        assert [f"{found.verdict}/{found.cause}" for found in self.findings] == [label], self.findings
        lines, first = inspect.getsourcelines(marked_in)
        line = first + next(at for at, text in enumerate(lines) if text.endswith("# here\n"))
        assert self.findings[0].location == f"{inspect.getsourcefile(marked_in)}:{line}"
        return self.findings[0]


@pytest.fixture
def watch(tmp_path):
    def watched(training, allow=()):
        watcher = Watcher(Folder(tmp_path), ScanSettings(20, allow))
        torch.manual_seed(0)
        watcher.install()
        try:
            training()
        finally:
            watcher.finish()
        return Watched(watcher)

    return watched


@pytest.fixture
def train(watch):
    """Watches a few steps of `loss_of(h)`, where h is a linear layer's output."""

    def trained(loss_of, steps=2, shape=(6, 4)):
        def training():
            layer = torch.nn.Linear(shape[-1], shape[-1])
            optimizer = torch.optim.SGD(layer.parameters(), lr=0.01)
            for _ in range(steps):
                loss_of(layer(torch.randn(shape))).backward()
                optimizer.step()
                optimizer.zero_grad()

        return watch(training)

    return trained

"""A worker serves one op after another only while none has left anything in it."""

import pytest
import yaml

from gradcheck_cli.isolation.gpu_workers import FindResidue, Residue
from gradcheck_cli.isolation.messages import Point
from gradcheck_cli.results.model import label
from gradcheck_cli.session import Session
from gradcheck_cli.spec import Overrides, load_specs
from tests.in_process import ThisProcess

LIBRARY = """
import os, sys, torch
held = open(__file__)  # so that no fork can share this import, as after it has started CUDA
folder = os.path.join(os.path.dirname(__file__), "__pycache__")
os.makedirs(folder, exist_ok=True)
print(os.getpid(), file=open(os.path.join(folder, "imports"), "a"))
first = {}

def sine(x):
    return x.sin()

def stale(x):
    return x * first.setdefault("scale", float(x.detach().abs().max()))

runs = iter([2])
latch = torch.zeros(())

def latched(x):
    if not latch:
        latch.numpy()[()] = x.detach().abs().max()  # as a kernel writes, unseen by autograd
    return x * latch.item()

def tuned(x):
    return x.sin() * next(runs, 1)  # as when an autotuner's trials add to the first result

def noisy(x):
    return x * torch.rand_like(x)

operator = torch.library.custom_op("warm::sine", sine, mutates_args=(), schema="(Tensor x) -> Tensor")

def registered(x):
    return operator(x)

class Hidden(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return stale(x)

    @staticmethod
    def backward(ctx, grad):
        return grad * first["scale"]

def hidden(x):
    return globals()["hidden".title()].apply(x)

class Scale(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.rand(3))

    def forward(self, x):
        return x * self.weight

def helper(x):
    return x.sin()

def patches(x):
    global helper
    helper = lambda x: x.sin()
    return helper(x)

def spoils(x):
    vars(torch.nn)["SPOILED".lower()] = True  # where no search for state looks
    return x.sin()

def dies(x):
    return os.abort() if getattr(torch.nn, "SPOILED".lower(), False) else x.sin()

def victim(x):
    return 2 * x - x.detach() if getattr(torch.nn, "SPOILED".lower(), False) else x.sin()
"""


@pytest.fixture(scope="module")
def session():
    with Session(jobs=1) as session:
        session._keeps_warm = lambda device: True
        yield session


@pytest.fixture
def plans(tmp_path):
    def made(*names):
        (tmp_path / "library.py").write_text(LIBRARY)
        ops = [{"name": f"op{at}", "target": f"library.py:{name}"} for at, name in enumerate(names)]
        defaults = {"device": "cpu", "repeats": 2, "inputs": [{"shape": [3]}]}
        (tmp_path / "spec.yaml").write_text(yaml.safe_dump({"defaults": defaults, "ops": ops}))
        return load_specs([tmp_path / "spec.yaml"], Overrides())

    return made


@pytest.fixture
def check(session, plans, tmp_path):
    def checked(*names):
        run = session.run(plans(*names))
        return list(map(label, run.ops)), len((tmp_path / "__pycache__/imports").read_text().split())

    return checked


def test_sound_ops_share_one_import(check):
    assert check("sine", "Scale", "sine") == (["pass"] * 3, 1)


def test_state_is_still_sought_in_fresh_processes(check):
    assert check("sine", "stale")[0] == ["pass", "nondeterminism/state"]


@pytest.mark.usefixtures("own_imports")
@pytest.mark.parametrize(
    ("name", "left_behind"),
    [
        ("sine", None),
        ("noisy", None),
        ("Scale", None),
        ("stale", "other values"),
        ("latched", "other values"),
        ("tuned", "something that changes the second call's results"),
        ("patches", "other functions"),
        ("hidden", "a Function that it finds only as it runs"),
        ("registered", "native code or a registered operator, whose state cannot be seen"),
    ],
)
def test_what_first_calls_leave_behind_is_seen(plans, name, left_behind):
    workers = ThisProcess(*plans(name))
    workers.state.imports_unshared = True
    assert workers.ask(FindResidue(Point(1, "float64", 0))) == Residue(True, left_behind)


def test_a_crash_in_an_inherited_worker_is_confirmed_in_a_new_one(check):
    assert check("spoils", "dies") == (["pass", "pass"], 2)


def test_a_finding_in_an_inherited_worker_is_confirmed_in_a_new_one(check):
    assert check("spoils", "victim") == (["pass", "pass"], 2)

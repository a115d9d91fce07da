"""A worker serves one op after another only while none has left anything in it."""

import pytest
import yaml

from gradcheck_cli.results.model import label
from gradcheck_cli.session import Session
from gradcheck_cli.spec import Overrides, load_specs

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

latch = torch.zeros(())

def latched(x):
    if not latch:
        latch.numpy()[()] = x.detach().abs().max()  # as a kernel writes, unseen by autograd
    return x * latch.item()

def tuned(x):
    is_first = not hasattr(torch.nn, "TUNED".lower())
    vars(torch.nn)["TUNED".lower()] = True
    return x.sin() * (2 if is_first else 1)

class Hidden(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return stale(x)

    @staticmethod
    def backward(ctx, grad):
        return grad * first["scale"]

def hidden(x):
    return globals()["hidden".title()].apply(x)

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
def check(session, tmp_path):
    def checked(*names):
        (tmp_path / "library.py").write_text(LIBRARY)
        ops = [{"name": f"op{at}", "target": f"library.py:{name}"} for at, name in enumerate(names)]
        defaults = {"device": "cpu", "repeats": 2, "inputs": [{"shape": [3]}]}
        (tmp_path / "spec.yaml").write_text(yaml.safe_dump({"defaults": defaults, "ops": ops}))
        run = session.run(load_specs([tmp_path / "spec.yaml"], Overrides()))
        return list(map(label, run.ops)), len((tmp_path / "__pycache__/imports").read_text().split())

    return checked


def test_sound_ops_share_one_import(check):
    assert check("sine", "sine", "sine") == (["pass"] * 3, 1)


@pytest.mark.parametrize("stateful", ["stale", "latched", "tuned", "hidden"])
def test_state_is_still_sought_in_fresh_processes(check, stateful):
    assert check(stateful)[0] == ["nondeterminism/state"]


def test_a_crash_in_an_inherited_worker_is_confirmed_in_a_new_one(check):
    assert check("spoils", "dies") == (["pass", "pass"], 2)


def test_a_finding_in_an_inherited_worker_is_confirmed_in_a_new_one(check):
    assert check("spoils", "victim") == (["pass", "pass"], 2)

"""Whole scans, each of which starts the script in a process of its own."""

import json
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from tests.processes import processes_in, wait_until

EXAMPLE = Path(__file__).parents[2] / "examples" / "scan" / "train.py"
TWO_RANKS = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
SQUARE = """
import os, torch, torch.utils.checkpoint

class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0] * {slope}

torch.manual_seed(0)
"""


@pytest.fixture
def scan(tmp_path):
    def scanned(*arguments, script="", slope=2):
        (tmp_path / "train.py").write_text(SQUARE.format(slope=slope) + textwrap.dedent(script))
        command = [sys.executable, "-m", "gradcheck_cli", "scan", "--json=report.json", *map(str, arguments)]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        wait_until(lambda: not processes_in(tmp_path))
        return done, {op["name"]: op for op in json.loads((tmp_path / "report.json").read_text())["ops"]}

    return scanned


def line_at(location, folder):
    file, line = location.rsplit(":", 1)
    return (folder / file).read_text().splitlines()[int(line) - 1]


def test_the_example_is_convicted_at_its_line(scan, tmp_path):
    done, ops = scan("--steps=2", EXAMPLE)
    found = ops["FusedSiLU"]["findings"][0]
    assert (done.returncode, found["cause"], found["module"], found["step"]) == (1, "state", "0", 1)
    assert "FusedSiLU.apply" in line_at(found["location"], tmp_path)
    assert "the gradient is right" not in done.stdout


def test_a_healthy_script_keeps_its_numbers_and_is_stopped_without_its_handlers(scan, tmp_path):
    script = """
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout(0.5))
        try:
            for step in range(5):
                y = torch.utils.checkpoint.checkpoint(model, torch.randn(3, 4), use_reentrant=False)
                loss = Square.apply(y).sum()
                loss.backward()
                print("loss", loss.item(), model[0].bias.grad.tolist())
        finally:
            print("saved")
    """
    done, ops = scan("--steps=3", "train.py", script=script)
    alone = subprocess.run([sys.executable, "train.py"], cwd=tmp_path, capture_output=True, text=True)
    losses = [line for line in done.stderr.splitlines() if line.startswith(("loss", "saved"))]
    assert losses == alone.stdout.splitlines()[:3]
    assert done.returncode == 0 and {"gradient", "step"} <= set(ops["Square"]["checked"])


def test_a_crash_keeps_its_traceback_and_what_was_found(scan):
    script = """
        Square.apply(torch.randn(5, requires_grad=True)).sum().backward()
        raise OSError("the disk is full")
    """
    done, ops = scan("train.py", script=script, slope=2.1)
    assert "Traceback" in done.stderr and "OSError: the disk is full" in done.stderr
    assert (done.returncode, ops["Square"]["verdict"], ops["train.py"]["verdict"]) == (
        1,
        "wrong-gradient",
        "error",
    )


def test_a_fault_that_needs_the_whole_batch_is_not_cut_away(scan, tmp_path):
    script = """
        for step in range(2):
            Square.apply(torch.randn(1200, 128, requires_grad=True)).sum().backward()
    """
    done, ops = scan("train.py", script=script, slope="(2 + (torch.arange(len(grad))[:, None] >= 1024))")
    assert ops["Square"]["verdict"] == "wrong-gradient", done.stdout
    assert "Square.apply" in line_at(ops["Square"]["findings"][0]["location"], tmp_path)


def test_a_module_that_never_calls_backward_is_unsettled(scan):
    done, ops = scan("-m", "json.tool", "--help")
    assert done.returncode == 3 and "never called backward" in ops["json.tool"]["findings"][0]["summary"]


def test_the_findings_of_ranks_are_merged(scan, tmp_path):
    script = """
        torch.distributed.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
        for step in range(100):
            y = model(torch.randn(3, 4))
            (Square.apply(y) if os.environ["RANK"] == "1" else y).sum().backward()
    """
    done, ops = scan("--steps=2", *TWO_RANKS, "train.py", script=script, slope=2.1)
    assert done.returncode == 1 and "Square.apply" in line_at(
        ops["Square"]["findings"][0]["location"], tmp_path
    )
    assert "in each of 2 processes" in ops["train.py"]["notes"][0]


def test_ranks_replay_a_collective_together_and_the_script_goes_on_unchanged(scan, tmp_path):
    script = """
        import torch.distributed as dist
        dist.init_process_group("gloo")
        layers = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
        model = torch.nn.parallel.DistributedDataParallel(layers)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        torch.manual_seed(dist.get_rank())
        for step in range(2):
            means = model(torch.randn(5, 4)).exp().mean(0)
            dist.all_reduce(means)
            optimizer.zero_grad()
            means.square().sum().backward()
            optimizer.step()
        before = [each.clone() for each in (*layers.state_dict().values(), torch.get_rng_state())]
        dist.destroy_process_group()
        print("kept:", all(map(torch.equal, before, (*layers.state_dict().values(), torch.get_rng_state()))))
    """
    done, ops = scan(*TWO_RANKS, "train.py", script=script)
    found = ops["train.py"]["findings"][0]
    assert "exactly 1/2 of" in found["summary"] and "all_reduce" in line_at(found["location"], tmp_path)
    assert done.stderr.count("True") == 2 and "False" not in done.stderr


@pytest.mark.gpu
@pytest.mark.parametrize(("slope", "code"), [(2, 0), (2.04, 1)])
def test_mixed_precision_on_a_gpu(scan, slope, code):
    script = """
        model = torch.nn.Sequential(torch.nn.Embedding(9, 32), torch.nn.Linear(32, 32)).cuda()
        optimizer, scaler = torch.optim.Adam(model.parameters()), torch.amp.GradScaler(init_scale=2.0**30)
        for step in range(100):
            with torch.autocast("cuda"):
                loss = Square.apply(model(torch.randint(9, (64,), device="cuda"))).mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    """
    done, ops = scan("train.py", script=script, slope=slope)
    assert (done.returncode, ops["train.py"]["defect"]) == (code, False), done.stdout

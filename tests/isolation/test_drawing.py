"""Inputs that are drawn ahead are the seed's own numbers."""

import pytest
import torch
import yaml

from gradcheck_cli.ops import drawing
from gradcheck_cli.ops.inputs import ArgumentMaker
from gradcheck_cli.spec import Overrides, load_specs

INPUTS = {
    "x": {"shape": [40], "scale": 2},
    "y": {"shape": [3], "init": "uniform"},
    "order": {"shape": [5], "dtype": "int64", "init": "randperm"},
    "labels": {"shape": [5], "dtype": "int64", "high": 9},
}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_each_seed_gives_the_same_numbers_and_leaves_the_same_generator(tmp_path, monkeypatch, device):
    monkeypatch.setattr(drawing, "_MOST_NUMBERS", 150)  # room for two draws
    op = {"name": "op", "target": "torch:sin", "inputs": INPUTS}
    (tmp_path / "spec.yaml").write_text(yaml.safe_dump({"ops": [op]}))
    described = load_specs([tmp_path / "spec.yaml"], Overrides())[0].source.arguments
    maker, ahead = ArgumentMaker(torch.bfloat16, torch.device(device), {}), drawing.InputsAhead(described)
    for seed in (0, 0, 1, 5, 0):
        torch.manual_seed(seed)
        expected = maker.arguments(described), torch.rand(3)
        made = ahead.drawn(maker, seed), torch.rand(3)
        torch.testing.assert_close(made, expected, rtol=0, atol=0)
        assert [x.requires_grad for x in made[0][0]] == [x.requires_grad for x in expected[0][0]]
        made[0][0][0].detach().zero_()  # as an op that works in place would

import sys
from types import SimpleNamespace

import pytest
import torch

from gradcheck_cli.ops.autotune import ForcedConfigs
from gradcheck_cli.ops.variations import in_sizes_of, with_hard_values
from gradcheck_cli.plans.cases import CASE, Case
from gradcheck_cli.report.terminal import op_section
from gradcheck_cli.results.model import label
from gradcheck_cli.session.sizes import dimensions
from gradcheck_cli.spec import SpecError

EXPLORE = {"explore": True, "allow": ["in-place"], "repeats": 1}


@pytest.mark.parametrize(
    ("target", "plain", "fault", "case"),
    [
        ("Norm", "norm_plain", "padding-lanes", "size:16=1,6=1"),
        ("Norm", "norm_plain", "late-rows", "size:6=129,16=2"),
        ("Loss", "loss_plain", "no-maximum", "large:logits"),
        ("Loss", "loss_plain", "counts-ignored", "ignored:labels"),
    ],
)
def test_the_smallest_failing_case_is_reported_with_its_command(diagnosis, target, plain, fault, case):
    result = diagnosis(target, plain, fault, (6, 16), **EXPLORE)
    assert result.defect and result.findings[0].params == {CASE: case}, op_section(result)
    assert result.reproduce.endswith(f"--only op --case {case}")
    assert f"when {Case.parse(case.split(',')[0]).in_words()}." in result.findings[0].evidence[0]
    assert label(diagnosis(target, plain, fault, (6, 16), case=case, **EXPLORE)) == label(result)


@pytest.mark.parametrize(
    ("target", "plain", "shape"),
    [("Norm", "norm_plain", (6, 16)), ("Loss", "loss_plain", (6, 16)), ("pooled", "pooled_plain", (6, 16))],
)
def test_a_right_kernel_survives_every_case(diagnosis, target, plain, shape):
    result = diagnosis(target, plain, None, shape, **EXPLORE)
    assert result.verdict == "pass" and "explore" in result.checked, op_section(result)


def test_ties_may_be_broken_in_any_way_but_must_add_up(diagnosis):
    assert diagnosis("pooled", "pooled_plain", case="size:48=200").verdict == "pass"
    assert diagnosis("middle", "middle_plain", shape=(7, 8), case="size:7=300").verdict == "pass"
    result = diagnosis("pooled", "pooled_plain", "every-tie", case="size:48=64")
    assert "shares do not add up" in result.findings[0].summary, op_section(result)


def test_sizes_that_must_agree_move_together():
    labels, lengths = torch.tensor([7, 0, 3]), torch.tensor([0, 2, 8])
    arguments = (torch.rand(3, 8).softmax(1), torch.randn(16), labels, lengths, [8], 8.0)
    p, gate, labels, lengths, shape, scale = in_sizes_of(Case.parse("size:8=5,16=10"), arguments)
    assert (p.shape, gate.shape, shape, scale) == ((3, 5), (10,), [5], 8.0)
    assert (labels.tolist(), lengths.tolist()) == ([4, 0, 3], [0, 2, 5])
    torch.testing.assert_close(p.sum(1), torch.ones(3))


def test_a_varied_input_keeps_its_layout():
    heads = torch.randn(2, 5, 3, 4).transpose(1, 2)
    for varied in (in_sizes_of(Case.parse("size:5=7"), heads), with_hard_values(heads, "zeros")):
        assert varied.transpose(1, 2).is_contiguous()
    assert in_sizes_of(Case.parse("size:5=7"), torch.randn(4).expand(5, 4)).is_contiguous()


def test_coordinates_keep_their_size_and_a_square_is_split():
    moved = [(ways[0].length, ways[0].axis) for ways in dimensions([(64, 64), (10, 3)])]
    assert moved == [(10, None), (64, None), (64, -2), (64, -1)]


def test_each_autotune_config_that_survives_pruning_is_forced(monkeypatch):
    class Autotuner:
        base_fn, arg_names, configs = abs, ("size",), (16, 32, 64)

        def prune_configs(self, kwargs):
            return [config for config in self.configs if config <= self.nargs["size"]]

        def run(self, size):
            return self.configs

    monkeypatch.setitem(sys.modules, "triton.runtime.autotuner", SimpleNamespace(Autotuner=Autotuner))
    forced, seen = ForcedConfigs(), []
    for choice in ("1@other", "0", "1@abs", None):
        forced.force(choice)
        seen.append((Autotuner().run(40), dict(forced.offered)))
    offered = {"abs": ["16", "32"]}
    assert seen == [((16, 32, 64), {}), ([16], offered), ([32], offered), ((16, 32, 64), {})]


def test_a_mistyped_case_is_refused(plan_of):
    with pytest.raises(SpecError, match="--case: 'size:3' is not a case"):
        plan_of("Norm", case="size:3")

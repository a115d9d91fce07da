"""Ops on sparse tensors, in whole diagnoses."""

import pytest
import torch
import yaml

from gradcheck_cli import diagnose
from gradcheck_cli.ops.flatten import flatten_call
from gradcheck_cli.ops.load import open_source
from gradcheck_cli.results.model import label
from gradcheck_cli.spec import Overrides, load_specs

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b, factor):
        ctx.save_for_backward(a, b)
        ctx.factor = factor
        return a.to_dense() @ b

    @staticmethod
    def backward(ctx, grad):
        a, b = ctx.saved_tensors
        whole = grad @ b.T
        whole[1, 2] *= ctx.factor
        return whole.sparse_mask(a), a.to_dense().T @ grad, None


def operands(layout):
    dense = torch.tensor([[1.0, 0, 0], [0, 2, 3]], dtype=torch.float64)
    right = torch.linspace(-1, 2, 6, dtype=torch.float64).view(3, 2)
    return dense.to_sparse(layout=layout).requires_grad_(), right.requires_grad_()


def test_a_test_that_only_lacks_masked_gets_that_as_its_fix():
    result = diagnose(Product.apply, (*operands(torch.sparse_coo), 1.0))
    assert label(result) == "precision/sparse" and "masked=True" in result.fix.call
    names = {"gradcheck": torch.autograd.gradcheck, "fn": Product.apply}
    assert eval(result.fix.call, names, {"inputs": (*operands(torch.sparse_coo), 1.0)})


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_wrong_stored_element_is_named_by_its_coordinates(layout):
    found = diagnose(Product.apply, (*operands(layout), 1.05)).findings[0]
    assert (found.verdict, found.input_index, found.element) == ("wrong-gradient", 0, [1, 2])


def test_a_sparse_gradient_of_a_dense_input_is_no_defect():
    def look_up(table):
        return torch.nn.functional.embedding(torch.tensor([0, 2, 2]), table, sparse=True)

    assert diagnose(look_up, (operands(torch.sparse_coo)[1],)).defect is False


@pytest.mark.parametrize("layout", ["sparse_coo", "sparse_csr", "sparse_csc", "sparse_bsr", "sparse_bsc"])
def test_a_spec_gives_the_op_that_layout(layout, tmp_path, own_imports):
    source = f"import torch\ndef dense(a):\n    assert a.layout == torch.{layout}\n    return a.to_dense()"
    (tmp_path / "sparse_op.py").write_text(source)
    op = {
        "name": "op",
        "target": "sparse_op.py:dense",
        "inputs": {"a": {"shape": [20, 20], "layout": layout}},
    }
    (tmp_path / "spec.yaml").write_text(yaml.safe_dump({"ops": [op]}))
    plan = load_specs([tmp_path / "spec.yaml"], Overrides())[0]
    flat = open_source(plan.source)("float64", "cpu", {}, 0)
    assert 0.35 < flat.call(*flat.tensors)[0].count_nonzero() / 400 < 0.65


@pytest.mark.parametrize("factor", [1.0, 1.05])
def test_a_sparse_output_is_checked_through_its_dense_form(factor):
    def scaled(values):
        values = factor * values - (factor - 1) * values.detach()
        return torch.sparse_coo_tensor([[0, 2]], values, (3,), check_invariants=True)

    flat = flatten_call(scaled, [torch.ones(2, dtype=torch.float64, requires_grad=True)], {}).made_dense()
    assert torch.autograd.gradcheck(flat.call, flat.tensors, raise_exception=False) == (factor == 1)

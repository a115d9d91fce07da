"""Under the mode, torch must compute exactly what it computes without it."""

import numpy as np
import pytest
import torch

from gradcheck_cli.checks.memory.data import Setup
from gradcheck_cli.checks.memory.probes.allocations import Allocations
from gradcheck_cli.checks.memory.probes.arena import Arena
from gradcheck_cli.checks.memory.probes.mode import guarding
from gradcheck_cli.checks.memory.probes.pages import HostPages


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def allocations(request):
    return Allocations(Arena(torch.device(request.param)), Setup())


def writes_through_views(x):
    x[1:, ::2].mul_(2)
    x.t()[0] += 1
    return x


def grows_out(x):
    out = x.new_zeros(2)
    assert torch.add(x, 1, out=out) is out
    return out


def grows_in_place(x):
    grown = x.flatten().clone().resize_(20)
    grown[15:] = 1
    return grown


def shares_storage(x):
    alias = x.new_empty(0).set_(x.untyped_storage(), 2, (3,), (2,))
    alias.zero_()
    return x


def conjugates(x):
    z = torch.complex(x, x.flip(0))
    return torch.linalg.pinv(z.mH @ z + 3 * torch.eye(5, device=x.device)).imag


def splits_unsafely(x):
    first, _ = x.unsafe_chunk(2, 1)
    first.zero_()
    return x


def goes_sparse(x):
    return (x.to_sparse() * 2).to_dense() + torch.as_strided_copy(x[1:], (3, 5), (1, 1), 0)


@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
@pytest.mark.parametrize(
    "program",
    [
        writes_through_views,
        grows_out,
        grows_in_place,
        shares_storage,
        conjugates,
        splits_unsafely,
        goes_sparse,
    ],
)
def test_results_are_unchanged(allocations, program):
    x = torch.arange(15.0, device=allocations.arena.device).reshape(3, 5)
    with guarding(allocations):
        guarded = program(x.clone())
    assert allocations.guards(guarded)
    torch.testing.assert_close(guarded, program(x.clone()))


def test_a_tensor_ends_where_its_block_ends(allocations):
    with guarding(allocations):
        odd = torch.tensor([1, 2, 3], dtype=torch.int8, device=allocations.arena.device)
    block = allocations.arena.block_of(odd.untyped_storage())
    assert odd.data_ptr() + 3 == block.start + block.size


def test_a_block_is_recycled_only_after_its_last_view_dies(allocations):
    with guarding(allocations):
        view = torch.ones(8, device=allocations.arena.device)[2:]
        address = view.untyped_storage().data_ptr()
        other = torch.zeros(8, device=allocations.arena.device)
        assert view.tolist() == [1] * 6
        del view
        assert torch.zeros_like(other).data_ptr() == address


def test_numpy_keeps_its_memory():
    array = np.zeros(3)
    with guarding(Allocations(Arena(torch.device("cpu")), Setup())):
        torch.from_numpy(array).add_(1)
    assert array.tolist() == [1, 1, 1]


def test_tensors_past_the_limit_work_and_are_owned_up_to(monkeypatch):
    monkeypatch.setattr(HostPages, "most_blocks", 2)
    allocations = Allocations(Arena(torch.device("cpu")), Setup())
    with guarding(allocations):
        tensors = [torch.ones(3) for _ in range(3)]
    assert [allocations.guards(tensor) for tensor in tensors] == [True, True, False]
    assert "more than 2 tensors" in allocations.unguarded


def test_poison_needs_no_guards():
    with guarding(Allocations(None, Setup(poison="nan"))):
        assert torch.empty(3).isnan().all()

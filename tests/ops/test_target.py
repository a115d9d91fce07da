import random
import sys

import numpy as np
import pytest
import torch

from gradcheck_cli.ops.flat_op import SetupError
from gradcheck_cli.ops.load import open_source
from tests.ops.running import first_case, passes_gradcheck, plan_of

pytestmark = pytest.mark.usefixtures("own_imports")
X = "inputs: [{shape: [2, 3]}]"
OPS = """
import ctypes, random, threading
import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

seen = []

def record(*args, **kwargs):
    seen.append((args, kwargs))
    return args[0]

def drawn(dtype, device, n):
    seen.append((dtype, device, n, random.random(), np.random.rand()))
    return torch.randn(n, dtype=dtype).requires_grad_()

base = torch.arange(12.0).requires_grad_()

def views(dtype, device):
    return [base[1::2], base.detach()[:1].expand(6)]

def lazy(dtype, device):
    z = torch.tensor([1 + 2j], requires_grad=True).conj()
    return z, z.imag

def compressed(dtype, device):
    return torch.eye(2, dtype=dtype).to_sparse_csr().requires_grad_(), torch.eye(2, dtype=dtype).to_sparse()

def frozen(dtype, device):
    return (torch.ones(2),)

def as_dict(dtype, device):
    return {"x": base}

class Net(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear = nn.Linear(3, width)
        self.phase = nn.Parameter(torch.randn(width, dtype=torch.complex64))
        self.lock, self.library = threading.Lock(), ctypes.CDLL(None)

    def forward(self, x):
        return checkpoint(lambda x: self.linear(x).sin(), x, use_reentrant=False) * self.phase

net = Net(2)
normed = nn.utils.parametrizations.weight_norm(nn.Linear(3, 2))

if __name__ == "__main__":
    raise SystemExit
"""


@pytest.fixture
def plan(tmp_path):
    (tmp_path / "ops.py").write_text(OPS)
    return lambda keys: plan_of(tmp_path, keys)


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def tensor(plan, description, dtype="float64"):
    keys = f"target: ops.py:record, inputs: [{description}, {{shape: []}}], params: {{N: 3, S: [[4, 5]]}}"
    return first_case(plan(keys), dtype).tensors[0]


def test_a_seed_is_the_same_point_in_every_dtype(plan):
    spec = plan(f"target: torch.sin, {X}")
    torch.manual_seed(7)
    expected = torch.randn(2, 3, dtype=torch.float64)
    for dtype in ("float64", "float32", "bfloat16"):
        (drawn,) = first_case(spec, dtype, seed=7).tensors
        assert drawn.is_leaf and drawn.requires_grad
        assert torch.equal(drawn, expected.to(getattr(torch, dtype)))


@pytest.mark.parametrize(
    ("description", "expected", "dtype"),
    [
        ("{values: [[1, N], [3, -.inf]]}", [[1, 3], [3, -float("inf")]], torch.float64),
        ("{values: 0.1}", 0.1, torch.float64),
        ("{shape: [2], values: 2, dtype: fp32}", [2, 2], torch.float32),
        ("{shape: [2, 1], values: [1, 2], dtype: int}", [[1], [2]], torch.int32),
        ("{values: [true, false], dtype: bool}", [True, False], torch.bool),
        ("{shape: [2], init: ones, scale: N, offset: 1}", [4, 4], torch.float64),
        ("{shape: [1], init: zeros, dtype: complex64}", [0], torch.complex64),
        ("{shape: [2], init: randint, low: N, high: N+1}", [3, 3], torch.float64),
    ],
)
def test_given_entries(plan, description, expected, dtype):
    made = tensor(plan, description)
    assert (made.tolist(), made.dtype) == (expected, dtype)
    assert made.requires_grad == (dtype.is_floating_point or dtype.is_complex)


def test_draws_keep_to_their_bounds_and_shapes(plan):
    parts = torch.view_as_real(tensor(plan, "{shape: [200], low: 2, high: N}", "complex128"))
    assert 2 <= parts.min() < 2.1 and 2.9 < parts.max() < 3
    assert set(tensor(plan, "{shape: [50], dtype: bool}").tolist()) == {True, False}
    assert sorted(tensor(plan, "{shape: [N], init: randperm}").tolist()) == [0, 1, 2]
    assert tensor(plan, "{shape: [2*N + 1, S, N//2, 0]}").shape == (7, 4, 5, 1, 0)


def test_other_arguments_arrive_as_written(plan):
    case = first_case(
        plan("""target: ops.py:record, params: {N: 3},
            inputs: [{shape: [1]}, N, 2*N, 1e-3, None, none, 'ij,jk', torch.half, {literal: N}, {a: [N]}],
            kwargs: {size: [N, 1], options: {literal: {shape: [2]}}}""")
    )
    case.call(*case.tensors)
    args, kwargs = sys.modules["ops"].seen[-1]
    assert args[1:] == (3, 6, 1e-3, None, "none", "ij,jk", torch.float16, "N", {"a": [3]})
    assert kwargs == {"size": [3, 1], "options": {"shape": [2]}}


def test_a_factory_runs_right_after_seeding(plan):
    (made,) = first_case(
        plan("target: torch.sin, factory: ops.py:drawn, params: {n: 3}"), "float32", 5
    ).tensors
    draws = random.Random(5).random(), np.random.RandomState(5).rand()
    assert sys.modules["ops"].seen == [(torch.float32, torch.device("cpu"), 3, *draws)]
    assert torch.equal(made, torch.randn(3, generator=torch.manual_seed(5)))


def test_tensors_are_fresh_and_keep_their_layout(plan):
    cases = open_source(plan("target: torch.mul, factory: ops.py:views").source)
    cases("float32", "cpu", {}, 0).tensors[0].detach().zero_()
    odd, spread = cases("float32", "cpu", {}, 0).tensors
    assert odd.tolist() == [1, 3, 5, 7, 9, 11]
    assert (odd.stride(), odd.storage_offset(), spread.stride()) == ((2,), 1, (0,))
    assert (odd.requires_grad, spread.requires_grad) == (True, False)


@pytest.mark.filterwarnings("ignore:Sparse")
def test_sparse_inputs_keep_their_layout(plan):
    rows, coordinates = first_case(plan("target: torch.mul, factory: ops.py:compressed")).tensors
    assert (rows.layout, coordinates.layout) == (torch.sparse_csr, torch.sparse_coo)
    assert rows.requires_grad and rows.to_dense().tolist() == [[1, 0], [0, 1]]


def test_a_lazy_conjugate_stays_lazy(plan):
    z, imaginary = first_case(plan("target: torch.mul, factory: ops.py:lazy")).tensors
    assert z.is_conj() and z.is_leaf and imaginary.is_neg()
    assert (z.item(), imaginary.item()) == (1 - 2j, -2)


@pytest.mark.parametrize(
    "target",
    [
        "ops.py:Net, constructor: [W], params: {W: 2}",
        "ops.py:Net, constructor: {width: 2}",
        "ops.py:net",
        "ops.py:net.forward",
        "ops.py:normed",
        "torch.nn:GRU, constructor: [3, 1]",
        "torch.nn:LazyLinear, constructor: [2]",
        "torch.nn:BatchNorm1d, constructor: [3]",
    ],
)
def test_modules_are_seeded_cast_and_checked_with_their_parameters(plan, target):
    cases = open_source(plan(f"target: {target}, {X}").source)
    first = cases("float64", "cpu", {"W": 2}, 1)
    cases("float16", "cpu", {"W": 2}, 2)
    second = cases("float64", "cpu", {"W": 2}, 1)
    assert all(map(torch.equal, first.tensors, second.tensors))
    checked = [tensor for tensor in second.tensors if tensor.requires_grad]
    assert len(checked) > 2 and {tensor.dtype for tensor in checked} <= {torch.float64, torch.complex128}
    for tensor in checked:
        tensor.detach().add_(0.25)
    assert passes_gradcheck(second)


def test_a_complex_trial_makes_a_module_complex(plan):
    case = first_case(plan(f"target: torch.nn:Linear, constructor: [3, 1], {X}"), "complex128")
    assert {tensor.dtype for tensor in case.tensors} == {torch.complex128}
    assert passes_gradcheck(case)


@pytest.mark.parametrize(
    "target",
    [
        "torch:neg",
        "torch.neg",
        "torch.ops.aten.neg",
        "torch:ops.aten.neg.default",
        "torch.ops.aten:neg",
        "aten::neg",
        "sub dir/flip.py:f",
        "random.py:f",
        "pack/inner/flip.py:f",
        "pack.inner.flip:f",
        "pack.inner.flip.f",
    ],
)
def test_each_form_of_target_is_found(tmp_path, target):
    files = {
        "sub dir/flip.py": "from neighbour import f",
        "sub dir/neighbour.py": "def f(x): return -x",
        "random.py": "def f(x): return -x",
        "pack/__init__.py": "SIGN = -1",
        "pack/inner/__init__.py": "",
        "pack/inner/flip.py": "from .. import SIGN\ndef f(x): return SIGN * x",
    }
    write(tmp_path, files)
    assert first_case(plan_of(tmp_path, f"target: {target}, {X}")).call(torch.tensor(2.0)) == (-2,)
    assert sys.modules["random"] is random


def test_two_files_of_one_name_stay_apart(tmp_path):
    write(tmp_path, {"a/ops.py": "def f(x): return x + 1", "b/ops.py": "def f(x): return x + 2"})
    case = first_case(plan_of(tmp_path, f"target: a/ops.py:f, reference: b/ops.py:f, {X}"))
    assert (case.call(torch.tensor(0.0)), case.reference(torch.tensor(0.0))) == ((1,), (2,))


def test_an_operator_is_found_after_the_file_that_registers_it(tmp_path):
    registration = (
        "from torch.library import Library\nlibrary = Library('spec_test', 'DEF')\n"
        "library.define('triple(Tensor value) -> Tensor')\n"
        "library.impl('triple', lambda value: 3 * value, 'CompositeImplicitAutograd')"
    )
    write(tmp_path, {"register.py": registration})
    case = first_case(plan_of(tmp_path, f"target: register.py:torch.ops.spec_test.triple, {X}"))
    assert (case.slots[0].name, case.call(torch.tensor(2.0))) == ("value", (6,))


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        (f"target: ops.py:recrod, {X}", "ops.py has no attribute 'recrod'; did you mean 'record'"),
        (f"target: torch.nn.functionl:gelu, {X}", "did you mean 'functional'"),
        (f"target: torch.ops.aten.sigmod, {X}", "did you mean 'sigmoid'"),
        (f"target: absent::op, {X}", "file or module that registers it"),
        (f"target: ops.py:seen, {X}", "cannot be called"),
        (f"target: ops.py:Net, {X}", "'width'.*constructor: "),
        ("target: torch.sin, factory: ops.py:drawn", r"'n'.*make_inputs\(dtype, device\)"),
        ("target: torch.sin, factory: ops.py:frozen", "no input requires grad"),
        ("target: torch.sin, factory: ops.py:as_dict", "not a dict"),
    ],
)
def test_what_is_missing_is_said_plainly(plan, keys, said):
    with pytest.raises(SetupError, match=said):
        first_case(plan(keys))


def test_an_import_that_fails_inside_the_target_is_not_blamed_on_the_spec(tmp_path):
    write(tmp_path, {"needy.py": "import absent_dependency"})
    with pytest.raises(ModuleNotFoundError, match="absent_dependency"):
        first_case(plan_of(tmp_path, f"target: needy:f, {X}"))

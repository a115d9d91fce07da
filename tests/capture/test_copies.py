"""What is probed is what the user runs, and a copy that differs convicts nobody."""

import ctypes
import itertools
import math
import pickle
import random
import sys
from types import ModuleType

import pytest
import torch

from gradcheck_cli import diagnose
from gradcheck_cli.api import _workers
from gradcheck_cli.capture.live import native
from gradcheck_cli.capture.live.control import with_control
from gradcheck_cli.capture.live.describing import shown
from gradcheck_cli.capture.live.errands import Errands
from gradcheck_cli.capture.live.factory import _cast
from gradcheck_cli.capture.live.hook import LiveCall
from gradcheck_cli.capture.live.pickling import pack
from gradcheck_cli.capture.live.torch_settings import undisturbed
from gradcheck_cli.ops.reach import Reach
from gradcheck_cli.results.model import label
from tests.capture.helpers import is_isolated

pytestmark = pytest.mark.filterwarnings("ignore:.*(beta state|prototype stage|invariant checks)")

LAYOUTS = {
    "coo": lambda dense: dense.to_sparse(),
    "uncoalesced": lambda dense: torch.sparse_coo_tensor([[0, 0]], dense[0], (2,)),
    "csr": lambda dense: dense.to_sparse_csr(),
    "bsc": lambda dense: dense.to_sparse_bsc((1, 1)),
    "mkldnn": lambda dense: dense.to_mkldnn(),
    "nested": lambda dense: torch.nested.nested_tensor([dense[0], dense[1, :1]]),
    "jagged": lambda dense: torch.nested.nested_tensor([dense[0], dense[1, :1]], layout=torch.jagged),
}


def unpickled(function, *arguments):
    call = LiveCall.bind("gradcheck", (function, arguments), {})
    return pickle.loads(pack(call, Reach(function), None).body)[0]


def traits(tensor):
    parts = tensor.detach().unbind() if tensor.is_nested else [tensor.detach().to_dense()]
    coalesced = tensor.is_sparse and tensor.is_coalesced()
    return tensor.layout, tensor.requires_grad, coalesced, [part.tolist() for part in parts]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_survives_a_pickle_and_a_cast(layout):
    given, held = (LAYOUTS[layout](torch.full((2, 2), n)).requires_grad_() for n in (1.0, 2.0))
    if layout != "jagged":  # which newer torches mark for their compiler, so that it takes another route
        copy = unpickled(lambda: held, given)
        assert (traits(copy.arguments[0]), traits(copy.function())) == (traits(given), traits(held))
    assert traits(_cast(given, "float64")) == traits(given)


def test_a_wrong_gradient_of_a_sparse_input_does_not_pass(ops):
    sparse = ops.point().detach().to_sparse().requires_grad_()
    result = diagnose(lambda s, x: ops.doubled_gradient(s.to_dense()) * x, (sparse, ops.point()))
    assert result.defect is not False


def test_no_lazy_module_is_woken_and_other_imports_are_no_part_of_an_op(monkeypatch):
    woken = []

    class Lazy(ModuleType):
        def __getattribute__(self, name):
            woken.append(name)
            return super().__getattribute__(name)

    lazy = Lazy("lazy")

    def op(x):
        return sys.modules["torch"].sin(x) if x.is_cpu else lazy.sin(x)

    before = Reach(op).code
    monkeypatch.setitem(sys.modules, "imported_later", ModuleType("imported_later"))
    assert Reach(op).code == before and not woken


def test_a_low_address_is_told_from_a_constant(monkeypatch):
    assert any(id(object) in mapping for mapping in native.writable_mappings())
    monkeypatch.setattr(native, "writable_mappings", lambda: [range(2**24, 2**30)])
    for address in (0x3AE9E330, 2**46):
        with pytest.raises(pickle.PicklingError, match="address"):
            unpickled(print, address)
    unpickled(print, 50_000_000, 2**25, 123_456_789, 2**30 + 16, random.Random(0))


@pytest.mark.parametrize("lookup", ["by_index", "by_pointer"])
@pytest.mark.parametrize(("excess", "verdict"), [(0, "pass"), (1, "wrong-gradient/value")])
def test_a_copy_that_lost_its_handle_does_not_count(ops, project, lookup, excess, verdict):
    result = diagnose(ops.square_with_handle(str(project / "square.so"), lookup, excess), ops.point())
    assert label(result) == verdict and not is_isolated(result)


def test_a_real_crash_is_confirmed_unless_cuda_prevents_it(ops, monkeypatch):
    def doubted():
        result = diagnose(ops.segfault, ops.point())
        assert label(result) == "memory/crash"
        return "could not be confirmed" in result.notes[-1]

    assert not doubted()
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    assert doubted()


def test_unwritten_memory_from_malloc_does_not_discredit_the_copy(ops):
    def reads_malloc(x):
        malloc = ctypes.CDLL(None).malloc
        malloc.restype = ctypes.POINTER(ctypes.c_ubyte)
        return ops.doubled_gradient(x) + malloc(4096)[2000]

    x = ops.point()
    copy = diagnose(ops.doubled_gradient, x)
    with _workers() as session:
        call = LiveCall.bind("gradcheck", (reads_malloc, x), {})
        errands = Errands(session.scratch, session, 60, math.inf)
        assert is_isolated(copy) and errands.confirmed(call, copy) is copy


def test_the_fork_that_confirms_a_copy_changes_no_file(ops, tmp_path):
    def logging(x):
        (tmp_path / "log").write_text("called")
        return ops.doubled_gradient(x)

    assert label(diagnose(logging, ops.point())) == "wrong-gradient/value"
    assert not (tmp_path / "log").exists()


def test_a_controlled_call_raises_only_where_its_numbers_differ(ops, monkeypatch):
    def controlled(function):
        return with_control(LiveCall.bind("gradcheck", (function, ops.point()), {}), undisturbed, 1e-3)

    calls = itertools.count()
    assert controlled(lambda x: x + next(calls)) is None
    call = controlled(lambda x: ops.Square.apply(x) * torch.rand_like(x))
    assert call.function(*call.arguments).shape == (3,)
    monkeypatch.setitem(ops.SETTINGS, "slope", 2.1)
    with pytest.raises(RuntimeError, match="other numbers"):
        call.function(*call.arguments)


@pytest.mark.parametrize(
    ("value", "text"),
    [
        ((3, 3), "(3, 3)"),
        (torch.Size([2]), "(2,)"),
        ([torch.ones(2), torch.half, None, object()], "[float32[2], torch.float16, None, object]"),
        ([[(1,)], []], "[[tuple], []]"),
        (list(range(100)), "[0, 1, 2, 3, 4, 5, 6, 7, ...]"),
        (("a" * 35,) * 3, f"('{'a' * 35}', ...)"),
    ],
)
def test_small_sequences_are_shown(value, text):
    assert shown(value) == text

import platform
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from gradcheck_cli.checks.findings import advice_for
from gradcheck_cli.checks.memory.inquiry import check_memory
from gradcheck_cli.isolation.fork_server import ForkServer
from gradcheck_cli.isolation.messages import Point

POINT = Point(1, "float64", 0)
MASK = {"mask": {"shape": [3], "dtype": "bool"}}
on_x86_linux = pytest.mark.skipif(
    (platform.system(), platform.machine()) != ("Linux", "x86_64"), reason="reads x86 registers"
)


def line_of(name, text):
    path = Path(__file__).with_name(name)
    return next(f"{path}:{n}" for n, line in enumerate(path.read_text().splitlines(), 1) if text in line)


@pytest.fixture
def check(hire, source_of):
    return lambda name, point=POINT, **kwargs: check_memory(hire(source_of(name, **kwargs)), point)


@pytest.fixture(scope="module")
def bare_fork_server(tmp_path_factory):
    """Workers whose fault handler does not compile. They say as little about a fault as CUDA does."""
    compiler = tmp_path_factory.mktemp("compiler") / "c++"
    compiler.write_text('#!/bin/sh\ncase "$*" in *fault_handler.c*) exit 1;; esac\nexec c++ "$@"\n')
    compiler.chmod(0o755)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CXX", str(compiler))
        patch.setenv("GRADCHECK_DOCTOR_CACHE", str(compiler.parent))
        fork_server = ForkServer()
    yield fork_server
    fork_server.close()


STRAYS = [
    ("w", "Forward", "its input 'w'", 1),
    ("mask", "Forward", "its input 'mask'", 2),
    ("output", "Forward", "the output", None),
    ("scratch", "Forward", "a scratch tensor of shape [2, 3]", None),
    ("cotangent", "Backward", "the grad_output for the output", None),
    ("gradient", "Backward", "the gradient of w", None),
]
SIDES = [("start", "before the start"), ("end", "past the end")]


@on_x86_linux
@pytest.mark.parametrize(("tensor", "stage", "title", "argument"), STRAYS)
@pytest.mark.parametrize(("side", "where"), SIDES)
@pytest.mark.parametrize(("kernel", "verb"), [("peek", "reads"), ("poke", "writes")])
def test_one_byte_astray_is_named(check, tensor, stage, title, argument, side, where, kernel, verb):
    result = check("stray", inputs=MASK, tensor=tensor, kernel=kernel, side=side)
    (found,) = result.findings
    assert (found.cause, found.summary) == ("out-of-bounds", f"{stage} {verb} {where} of {title}.")
    assert found.input_index == argument
    assert result.on_plain_call


@pytest.mark.parametrize(("tensor", "stage", "title", "argument"), STRAYS[::2])
@pytest.mark.parametrize(("side", "where"), SIDES)
def test_elimination_names_the_tensor_without_a_handler(
    hire, source_of, bare_fork_server, tensor, stage, title, argument, side, where
):
    source = source_of("stray", inputs=MASK, tensor=tensor, kernel="peek", side=side)
    (found,) = check_memory(hire(source, fork_server=bare_fork_server), POINT).findings
    assert (found.summary, found.input_index) == (f"{stage} reaches {where} of {title}.", argument)


@on_x86_linux
def test_elimination_does_not_take_our_misalignment_for_a_stray(hire, source_of, bare_fork_server):
    assert not check_memory(hire(source_of("aligned"), fork_server=bare_fork_server), POINT).findings


def test_a_large_stride_0_cotangent_is_named_without_a_handler(hire, source_of, bare_fork_server):
    workers = hire(source_of("dense_cotangent", size=100_000), fork_server=bare_fork_server)
    (found,) = check_memory(workers, POINT).findings
    assert found.summary == "Backward reaches past the end of the grad_output for the output."


@pytest.mark.parametrize(
    ("name", "kwargs", "cause", "plain", "said"),
    [
        ("dense_cotangent", {}, "out-of-bounds", False, "stride 0"),
        ("overruns_cached_table", {}, "out-of-bounds", True, "past the end of a scratch tensor of shape [5]"),
        (
            "overruns_in_custom_op",
            {},
            "out-of-bounds",
            True,
            "past the end of a scratch tensor of shape [11]",
        ),
        ("overruns_resized", {}, "out-of-bounds", True, "past the end of a scratch tensor of shape [9]"),
        ("refuses_misalignment", {"overrun": "write"}, "out-of-bounds", True, "Forward writes past the end"),
        (
            "refuses_misalignment",
            {"overrun": "read"},
            "out-of-bounds",
            True,
            "reads past the end of its input 'x'",
        ),
        ("null_gradient", {}, "crash", False, "no gradient is needed for w"),
        ("aborts", {}, "crash", True, "SIGABRT"),
        pytest.param("aligned", {"offset": 8}, "misaligned", True, "not aligned", marks=on_x86_linux),
        ("adds_into_empty", {}, "uninitialized", True, "scratch tensor of shape [7]"),
        ("adds_into_numpy_empty", {}, "uninitialized", True, "allocated by numpy.empty"),
        ("maximum_of_empty", {}, "uninitialized", True, "a finite pattern"),
        ("unwritten_index", {}, "uninitialized", True, "int64[3]"),
        ("unwritten_offset", {}, "uninitialized", True, "It runs when that memory holds zeros"),
        ("unwritten_when_frozen", {}, "uninitialized", False, "The gradient of x depends"),
        ("noisy_and_unwritten", {}, "uninitialized", True, "moved by at most"),
    ],
)
def test_memory_errors(check, name, kwargs, cause, plain, said):
    result = check(name, **kwargs)
    (found,) = result.findings
    assert (found.verdict, found.cause, result.on_plain_call) == ("memory", cause, plain)
    assert said in " ".join([found.summary, *found.evidence])
    assert (".contiguous()" in advice_for(found).advice) == (name == "dense_cotangent")


@pytest.mark.parametrize(
    ("name", "kwargs"),
    [
        ("alternates", {"period": 2}),
        ("alternates", {"period": 3}),
        ("alternates", {"period": 4}),
        *((name, {}) for name in ["races", "drifts", "draws", "nan_gradient", "mutates_input", "caches"]),
        ("returns_workspace", {}),
        ("inside_its_storage", {}),
    ],
)
def test_other_troubles_are_no_memory_errors(check, name, kwargs):
    result = check(name, **kwargs)
    assert (result.findings, result.notes) == ((), [])


@pytest.mark.parametrize(
    ("name", "slack"), [pytest.param("aligned", 16, marks=on_x86_linux), ("refuses_misalignment", 256)]
)
def test_our_own_misalignment_is_only_a_note(check, name, slack):
    result = check(name, size=5)
    assert not result.findings
    assert f"within {slack} bytes" in result.notes[0]


def test_an_exception_is_no_finding_and_leaves_memory_unchecked(check):
    result = check("raises")
    assert not result.findings
    assert "no such mode" in result.gave_up.message


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "complex64"])
def test_poison_works_in_every_dtype(check, dtype):
    assert check("adds_into_empty", replace(POINT, dtype=dtype)).findings[0].cause == "uninitialized"


def test_the_second_order_is_guarded(check):
    point = replace(POINT, order=2)
    (found,) = check("stray", point, inputs=MASK, tensor="gradient", kernel="peek", side="end").findings
    assert (found.cause, found.check) == ("out-of-bounds", "gradgradcheck")
    assert found.summary.startswith("Backward")


def test_unwritten_memory_is_placed_at_its_allocation(check):
    assert check("adds_into_empty").findings[0].location == line_of("ops.py", "spare, accumulator =")


@pytest.mark.skipif(not shutil.which("addr2line"), reason="needs addr2line")
def test_locate_gives_the_kernels_line_and_keeps_the_boundary(locate_in, source_of):
    source = source_of("stray", inputs=MASK, tensor="output", kernel="poke", side="end")
    found = locate_in(source, boundary=["fails from n=1"])
    assert found.location == line_of("kernels.cpp", "void poke")
    assert found.summary.endswith("past the end of the output.")
    assert found.boundary == ["fails from n=1"]


@pytest.mark.skipif(not shutil.which("addr2line"), reason="needs addr2line")
@pytest.mark.skipif(torch.__version__ < "2.8", reason="needs the dispatcher in torch's C interface")
def test_locate_gives_the_native_line_that_allocated_unwritten_memory(locate_in, source_of):
    found = locate_in(source_of("adds_native_empty"))
    assert (found.cause, found.location) == ("uninitialized", line_of("kernels.cpp", "aten::empty_like"))
    assert found.evidence[-1].endswith(f"called from {line_of('ops.py', '_library.read_fresh')}.")
    assert locate_in(source_of("adds_into_empty")).location == line_of("ops.py", "spare, accumulator =")

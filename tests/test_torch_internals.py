"""Holds each use of torch's internals to what we need of it. A failure here means that torch has changed."""

import ast
import importlib.machinery
import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from gradcheck_cli import torch_internals as internals
from gradcheck_cli.torch_internals import custom_ops
from gradcheck_cli.torch_internals.autograd import is_built_in

MODULE = Path(internals.__file__)
NAMES = sorted(set(re.findall(r'internal\("([^"]+)"\)', MODULE.read_text())))


@pytest.fixture(scope="module")
def doubled():
    @torch.library.custom_op("internals::doubled", mutates_args=())
    def doubled(values: torch.Tensor) -> torch.Tensor:
        return values.new_zeros(values.shape).add_(values, alpha=2)

    return doubled


@pytest.mark.parametrize("name", NAMES)
def test_torch_has(name):
    if "_cuda_" in name and not torch.backends.cuda.is_built():
        pytest.skip("needs a CUDA build")
    assert internals.internal(name) is not None


def test_what_torch_lacks_is_named():
    with pytest.raises(internals.TorchChanged, match=r"torch \S+ has no torch._C:_gone"):
        internals.internal("torch._C:_gone")
    with pytest.raises(internals.TorchChanged, match=r"has no Tensor._gone"):
        internals.private(torch.ones(1), "_gone")


def test_no_other_module_touches_what_torch_keeps_private():
    def is_private(dotted):
        return re.match(r"torch(\.\w+)*\._[A-Za-z]", dotted)

    for path in set(MODULE.parents[1].rglob("*.py")) - set(MODULE.parent.glob("*.py")):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                lead = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                assert not any(is_private(lead + alias.name) for alias in node.names), f"{path}:{node.lineno}"
            elif isinstance(node, ast.Attribute):
                assert not is_private(ast.unparse(node)), f"{path}:{node.lineno}"


def test_the_whole_package_imports_with_none_of_them():
    program = (
        "import importlib, pkgutil, gradcheck_cli, gradcheck_cli.torch_internals as internals\n"
        "internals.internal = internals.private = None\n"
        "for module in pkgutil.walk_packages(gradcheck_cli.__path__, 'gradcheck_cli.'):\n"
        "    importlib.import_module(module.name)\n"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_pytree_names_and_rebuilds_leaves():
    tree = internals.pytree()
    ((path, leaf),), structure = tree.tree_flatten_with_path({"a": [1]})
    assert (tree.keystr(path), tree.tree_unflatten([leaf + 1], structure)) == ("['a'][0]", {"a": [2]})
    assert tree.tree_leaves(tree.tree_map_only(int, str, (1, [2.0]))) == ["1", 2.0]


def test_a_handler_sees_operators_also_inside_a_registered_kernel(doubled):
    seen, x = [], torch.ones(2)

    def handle(func, args, kwargs):
        seen.append(str(func))
        if func.namespace == "aten":
            return internals.run_operator(func, args, kwargs)
        return internals.run_kernel_intercepted(handle, func, args, args, kwargs)

    with internals.intercepting_operators(handle):
        result = doubled(x)
        with internals.not_intercepting():
            x.sin()
    assert seen == ["internals.doubled.default", "aten.new_zeros.default", "aten.add_.Tensor"]
    assert result.tolist() == [2, 2]


def test_an_operator_run_from_a_handler_honours_lazy_conjugates():
    z = torch.complex(torch.eye(2) + 1, torch.ones(2, 2).triu())
    with internals.intercepting_operators(internals.run_operator):
        intercepted = torch.linalg.pinv(z)
    torch.testing.assert_close(intercepted, torch.linalg.pinv(z))


def test_operators_are_told_from_other_things(doubled):
    things = torch.ops.aten.mul.Tensor, torch.ops.aten.mul, torch.ops.aten, torch.mul
    assert [internals.is_overload(thing) for thing in things] == [True, False, False, False]
    assert [internals.is_operator(thing) for thing in things] == [True, True, False, False]
    assert [internals.is_operator_namespace(thing) for thing in things] == [False, False, True, False]
    assert type(doubled).__module__.startswith(internals.REGISTERING_MODULES)


def test_a_schema_is_found_in_each_form(doubled):
    for form in (doubled, torch.ops.internals.doubled, torch.ops.internals.doubled.default):
        assert [argument.name for argument in internals.schema_of(form).arguments] == ["values"]
    assert internals.schema_of(torch.ops.aten.mul) is internals.schema_of(torch.mul) is None


def test_the_dispatcher_lists_operators_and_their_kernels(doubled):
    assert "internals::doubled" in internals.registered_operators()
    assert "Autograd" in internals.kernel_table("internals::doubled")


def test_a_zero_tensor_is_told_from_a_tensor_of_zeros():
    assert internals.is_zero_tensor(torch._efficientzerotensor(2))
    assert not internals.is_zero_tensor(torch.zeros(2))


def test_lazy_bits_are_copied():
    like = torch._neg_view(torch.tensor([1j]).conj())
    assert internals.set_lazy_bits(torch.tensor([1 + 2j]), like).clone().tolist() == [-1 + 2j]


def test_a_storage_is_made_over_given_bytes():
    owner = torch.tensor([1, 2, 3], dtype=torch.uint8)
    assert internals.storage_at(owner.data_ptr() + 1, owner.device, 2).tolist() == [2, 3]


def test_a_modules_tensors_are_converted_and_replaced():
    module = torch.nn.BatchNorm1d(1)
    internals.convert_tensors(module, torch.Tensor.double)
    parameters, buffers = internals.tensor_stores(module)
    parameters["weight"] = stand_in = torch.ones(1)
    assert module.weight is stand_in and buffers["running_var"].dtype == torch.float64


def test_the_running_node_is_known_in_a_backward_only():
    names, y = [], torch.ones(1, requires_grad=True).sin()
    y.grad_fn.register_hook(lambda *_: names.append(internals.running_node().name()))
    y.backward()
    assert (names, internals.running_node()) == (["SinBackward0"], None)


def test_no_grad_is_told_from_a_functions_forward():
    seen = []

    class Noting(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            seen.append(internals.is_under_no_grad())
            return x.clone()

        @staticmethod
        def backward(ctx, g):
            return g

    y = Noting.apply(torch.ones(1, requires_grad=True))
    with torch.no_grad():
        seen.append(internals.is_under_no_grad())
    assert seen == [False, True]
    assert internals.python_backward(y.grad_fn) is Noting.backward
    assert internals.python_backward(y.sin().grad_fn) is None


def test_anomaly_mode_records_where_a_node_was_made():
    with torch.autograd.set_detect_anomaly(True):
        y = torch.ones(1, requires_grad=True).sin()
    assert "requires_grad=True).sin()" in internals.forward_stack(y.grad_fn)


def test_a_compiled_function_stays_compiled_through_a_mode_and_many_layouts():
    program = """
import torch
from gradcheck_cli import torch_internals as internals
from gradcheck_cli.torch_internals.autograd import is_built_in

flagged = torch.compile(lambda x: x * 1, backend=lambda graph, _: lambda *args: [graph(*args)[0] + 1])
assert not internals.has_compiled()
internals.keep_compiling()
with internals.intercepting_operators(internals.run_operator):
    assert flagged(torch.zeros(1)).all()
assert all(flagged(torch.zeros([1] * rank)).all() for rank in range(1, 12))
assert internals.has_compiled()
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_stocks_cotangent_checks_run_alone():
    def offset(x):
        y = x.sin()
        y.register_hook(lambda cotangent: cotangent + 1)
        return (y,)

    x = torch.ones(1, dtype=torch.float64, requires_grad=True)
    internals.run_stock_cotangent_checks(lambda x: (x.sin(),), (x.sin(),), (x,))
    with pytest.raises(RuntimeError, match="not multiplied by grad_output"):
        internals.run_stock_cotangent_checks(offset, offset(x), (x,))


@pytest.mark.gpu
def test_the_current_streams_handle():
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert internals.current_stream_handle(0) == stream.cuda_stream


def test_only_torchs_own_nodes_are_built_in():
    class Custom(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())

    x = torch.ones(2, requires_grad=True)
    written_through_a_view = x.clone()
    written_through_a_view[:1].mul_(2)
    nodes = [x.sin().grad_fn, x.sin().grad_fn.next_functions[0][0]]
    nodes += [Custom.apply(x).grad_fn, written_through_a_view.grad_fn]
    assert list(map(is_built_in, nodes)) == [True, True, False, False]


def test_each_of_two_watchers_sees_an_extensions_call(monkeypatch):
    """A scan has two: one samples custom ops, and one records the step."""
    spec = importlib.util.find_spec("cmath")
    if not isinstance(spec.loader, importlib.machinery.ExtensionFileLoader):
        pytest.skip("cmath, which stands in for an extension, is built into this Python")
    monkeypatch.setattr(custom_ops, "_makes_nodes", lambda module: True)
    seen = []

    def note(run, op, args, kwargs):
        seen.append(op.name)
        return run(*args, **kwargs)

    undo_first, undo_second = custom_ops.surround_custom_ops(note), custom_ops.surround_custom_ops(note)
    try:
        spec.loader.exec_module(extension := importlib.util.module_from_spec(spec))
        assert extension.sqrt(4) == 2
    finally:
        undo_second()
        undo_first()
    assert seen == ["cmath.sqrt"] * 2

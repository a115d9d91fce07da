import itertools

import pytest
import torch
from hypothesis import given, reject, settings
from hypothesis import strategies as st
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

from gradcheck_cli.ops.bundled import make_op
from gradcheck_cli.ops.bundled.stft import stft_abs
from gradcheck_cli.plans.bundled_kernels import KERNELS
from tests.kernels.helpers import cotangent_for, differentiable, evaluate, make_case, on_each_device

each_kernel = pytest.mark.parametrize("name", KERNELS)

TINY = {
    "dcn": {"batch": 1, "height": 2, "width": 3, "kernel_size": 2, "offset_groups": 2, "input_scale": 1.0},
    "dcn_pool": {"batch": 1, "height": 3, "width": 4, "rois": 2, "pooled_size": 2, "part_size": 2},
    "correlation": {"height": 3, "width": 4, "pad": 1, "stride1": 2},
    "conv": {"size": 3, "stride": 2, "pad": 1},
}
LARGEST = {
    "height": 9,
    "width": 9,
    "size": 7,
    "channels": 4,
    "out_channels": 4,
    "offset_groups": 2,
    "classes": 2,
}


def any_params(name):
    def values(key, parameter):
        if isinstance(parameter.default, float):
            return st.sampled_from([0.13, 0.37, 1.0])
        return st.integers(parameter.minimum, LARGEST.get(key, 3))

    return st.fixed_dictionaries({key: values(key, value) for key, value in KERNELS[name].params.items()})


@on_each_device
@each_kernel
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-4), ("float64", 1e-11)])
@settings(max_examples=25)
@given(data=st.data())
def test_output_and_gradients_match_plain_torch(name, dtype, tolerance, device, data):
    params = data.draw(any_params(name))
    try:
        op = make_op(name, None, params)
    except ValueError:
        reject()
    tensors = make_case(name, device, params, dtype=dtype).tensors
    exact = [tensor.detach().cpu().double().requires_grad_(tensor.requires_grad) for tensor in tensors]
    assert_close(
        [result.cpu().double() for result in evaluate(op, tensors)],
        evaluate(op.reference, exact),
        atol=tolerance,
        rtol=tolerance,
    )


@on_each_device
@each_kernel
@pytest.mark.parametrize("check", [gradcheck, gradgradcheck])
def test_passes_stock_checks(name, check, device):
    case = make_case(name, device, TINY[name])
    uses_atomics = name.startswith("dcn")
    assert check(case.call, case.tensors, nondet_tol=1e-12 if uses_atomics else 0)


@on_each_device
@each_kernel
def test_any_subset_of_inputs_can_be_frozen_at_both_orders(name, device):
    def both_orders(function, tensors):
        wanted = differentiable(tensors)
        output = function(*tensors)
        cotangent = cotangent_for(output).requires_grad_()
        first = torch.autograd.grad(output, wanted, cotangent, create_graph=True)
        penalty = sum(gradient.square().sum() for gradient in first)
        return first, torch.autograd.grad(penalty, [cotangent, *wanted], materialize_grads=True)

    op, tensors = make_op(name, None, TINY[name]), make_case(name, device, TINY[name]).tensors
    for needs in itertools.product(*({False, tensor.requires_grad} for tensor in tensors)):
        if any(needs):
            subset = [
                tensor.detach().requires_grad_(need) for tensor, need in zip(tensors, needs, strict=True)
            ]
            assert_close(both_orders(op, subset), both_orders(op.reference, subset))


@on_each_device
@each_kernel
def test_strided_inputs_and_cotangents_give_the_dense_result(name, device):
    case = make_case(name, device)
    strided = [torch.stack([tensor, tensor * 7], dim=-1)[..., 0] for tensor in case.tensors]
    (dense_out,), (strided_out,) = case.call(*case.tensors), case.call(*strided)
    assert torch.equal(dense_out, strided_out)
    assert_close(
        torch.autograd.grad(strided_out.sum(), differentiable(strided)),
        torch.autograd.grad(dense_out, differentiable(case.tensors), torch.ones_like(dense_out)),
    )


@on_each_device
@pytest.mark.parametrize("name", ["dcn", "dcn_pool"])
@pytest.mark.parametrize("wild", [float("nan"), float("inf"), -1e30, 2.0**32])
def test_wild_offsets_sample_nothing(name, wild, device):
    case = make_case(name, device)
    named = {slot.name: tensor for slot, tensor in zip(case.slots, case.tensors, strict=True)}
    named["offset"].detach().fill_(wild)
    output, grad_input, grad_offset, *_ = evaluate(case.call, case.tensors)
    assert (output == (named["bias"][:, None, None] if "bias" in named else 0)).all()
    assert not grad_input.any()
    assert not grad_offset.any()


@on_each_device
@pytest.mark.parametrize("image", [-1, 2, float("nan")])
def test_a_roi_of_no_image_pools_nothing(image, device):
    case = make_case("dcn_pool", device, {"batch": 2})
    case.tensors[1][:, 0] = image
    assert not any(result.any() for result in evaluate(case.call, case.tensors))


@on_each_device
def test_dcn_atomics_reorder_whatever_the_seed(device):
    case = make_case("dcn", device, {"pad_w": 1})
    runs = []
    for _ in range(20):
        torch.manual_seed(0)
        runs.append(evaluate(case.call, case.tensors))
    output, grad_input, *others = zip(*runs, strict=True)
    assert any(not torch.equal(gradient, grad_input[0]) for gradient in grad_input)
    assert_close(grad_input[1:], grad_input[:-1], atol=1e-13, rtol=0)
    for repeatable in (output, *others):
        assert all(torch.equal(result, repeatable[0]) for result in repeatable)


@on_each_device
@each_kernel
def test_a_seed_is_one_point_for_every_dtype_and_device(name, device):
    wide, narrow = make_case(name, "cpu", seed=3), make_case(name, device, dtype="float32", seed=3)
    assert all(torch.equal(a.float(), b.cpu()) for a, b in zip(wide.tensors, narrow.tensors, strict=True))
    assert all(tensor.is_leaf for tensor in narrow.tensors)
    assert not torch.equal(wide.tensors[0], make_case(name, "cpu", seed=4).tensors[0])
    assert any("host build" in note for note in narrow.notes) == (device == "cpu")


@pytest.mark.gpu
@each_kernel
def test_forward_and_backward_replay_from_a_cuda_graph(name):
    case, other = make_case(name, "cuda"), make_case(name, "cuda", seed=1)
    expected = evaluate(other.call, other.tensors)
    cotangent = cotangent_for(expected[0])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        (output,) = case.call(*case.tensors)
        gradients = torch.autograd.grad(output, differentiable(case.tensors), cotangent)
    for tensor, replacement in zip(case.tensors, other.tensors, strict=True):
        tensor.detach().copy_(replacement.detach())
    graph.replay()
    assert_close((output, *gradients), expected)


@pytest.mark.parametrize(
    ("name", "params", "message"),
    [
        ("dcn", {"width": 2}, "output is empty"),
        ("dcn", {"channels": 3, "offset_groups": 2}, "multiple of offset_groups"),
        ("dcn_pool", {"out_channels": 3, "classes": 2}, "multiple of classes"),
        ("correlation", {"kernel_size": 2}, "must be odd"),
        ("correlation", {"max_displacement": 2}, "output is empty"),
        ("conv", {"dims": 4}, "1, 2 or 3"),
        ("conv", {"dilation": 4}, "output is empty"),
    ],
)
def test_invalid_parameters_are_refused(name, params, message):
    with pytest.raises(ValueError, match=message):
        make_case(name, "cpu", params)


def test_a_whole_number_serves_as_a_real_parameter():
    whole, real = (make_case("dcn_pool", "cpu", {"spatial_scale": one}) for one in (1, 1.0))
    assert_close(whole.call(*whole.tensors), real.call(*real.tensors), atol=0, rtol=0)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "complex128"])
def test_other_dtypes_are_refused(dtype):
    with pytest.raises(NotImplementedError, match="not implemented for"):
        make_case("conv", "cpu", dtype=dtype)


@pytest.mark.parametrize("change", [torch.Tensor.float, lambda weight: weight[:1]])
def test_a_mismatched_input_never_reaches_a_kernel(change):
    case = make_case("conv", "cpu")
    x, weight, bias = case.tensors
    with pytest.raises(ValueError, match="expects weight"):
        case.call(x, change(weight), bias)


def test_stft_abs_of_a_constant_has_only_a_zero_frequency():
    expected = torch.zeros(2, 129, 4, dtype=torch.float64)
    expected[:, 0] = 256
    assert_close(stft_abs(torch.ones(2, 250, dtype=torch.float64)), expected)

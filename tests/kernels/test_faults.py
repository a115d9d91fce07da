"""Each fault misbehaves as described. Stray accesses land in margins that the tests own."""

import math

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from gradcheck_cli.plans.bundled_kernels import KERNELS
from tests.kernels.helpers import evaluate, make_case, on_each_device

MARGIN = 4096
aten = torch.ops.aten


def amid_nans(tensor):
    """A copy in the middle of a buffer of NaNs, and that buffer."""
    buffer = torch.full((tensor.numel() + 2 * MARGIN,), math.nan, dtype=tensor.dtype, device=tensor.device)
    inner = buffer[MARGIN:-MARGIN].view(tensor.shape).copy_(tensor.detach())
    return inner.detach().requires_grad_(tensor.requires_grad), buffer


class NanAllocations(TorchDispatchMode):
    """Fills each unwritten allocation with NaN, and puts margins of NaN around it."""

    def __init__(self):
        super().__init__()
        self.buffers = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket in (aten.new_empty, aten.empty_like):
            result.fill_(math.nan)
        elif func.overloadpacket is not aten.zeros_like:
            return result
        result, buffer = amid_nans(result)
        self.buffers.append(buffer)
        return result


def observe(case):
    """Which results hold a NaN, and how many elements were written outside the op's allocations."""
    tensors = [amid_nans(tensor)[0] for tensor in case.tensors]
    with NanAllocations() as allocations:
        results = evaluate(case.call, tensors)
    margins = torch.cat(
        [part for buffer in allocations.buffers for part in (buffer[:MARGIN], buffer[-MARGIN:])]
    )
    return [bool(result.isnan().any()) for result in results], int((~margins.isnan()).sum())


def agreement(name, fault, device, params=None):
    """Whether the output, and then each gradient, is the correct kernel's."""
    right, faulty = (make_case(name, device, params, fault=choice) for choice in (None, fault))
    pairs = zip(evaluate(right.call, right.tensors), evaluate(faulty.call, faulty.tensors), strict=True)
    return [torch.allclose(*pair) for pair in pairs]


@on_each_device
@pytest.mark.parametrize("name", KERNELS)
def test_correct_kernels_stay_inside_and_write_everything(name, device):
    has_nan, stray_writes = observe(make_case(name, device))
    assert not any(has_nan)
    assert stray_writes == 0


@on_each_device
def test_pad_swap_spoils_only_the_input_gradient_and_only_for_unequal_pads(device):
    assert agreement("dcn", "pad-swap", device) == [True, False, True, True, True, True]
    assert all(agreement("dcn", "pad-swap", device, {"pad_h": 1, "pad_w": 1}))


@on_each_device
def test_empty_output_shows_what_the_memory_held(device):
    assert observe(make_case("dcn", device, fault="empty-output")) == ([True] + [False] * 5, 0)


@pytest.mark.gpu
def test_race_loses_updates_to_the_input_gradient():
    assert agreement("dcn", "race", "cuda", {"pad_w": 1}) == [True, False, True, True, True, True]


@on_each_device
@pytest.mark.parametrize(("name", "fault"), [("correlation", "int-offsets"), ("conv", "default-stream")])
def test_some_faults_are_harmless_in_an_ordinary_test(name, fault, device):
    assert all(agreement(name, fault, device))


def test_race_is_harmless_on_the_host():
    assert all(agreement("dcn", "race", "cpu"))


@on_each_device
def test_unscaled_offsets_spoils_only_the_offset_gradient(device):
    assert agreement("dcn_pool", "unscaled-offsets", device) == [True, True, False]


@on_each_device
@pytest.mark.parametrize(("pad", "strays"), [(0, True), (1, True), (2, False)])
def test_short_padding_reads_outside_in_backward_until_pad_covers_the_shift(pad, strays, device):
    params = {"pad": pad, "max_displacement": 2, "kernel_size": 1}
    case = make_case("correlation", device, params, fault="short-padding")
    assert observe(case) == ([False, strays, strays], 0)


@on_each_device
@pytest.mark.parametrize("fault", [None, "dense-cotangent"])
def test_dense_cotangent_reads_past_a_stride_0_cotangent(fault, device):
    case = make_case("correlation", device, fault=fault)
    (output,) = case.call(*case.tensors)
    one, _ = amid_nans(output.new_ones(1))
    gradient, _ = torch.autograd.grad(output, case.tensors, one.expand_as(output))
    assert gradient.isnan().any() == (fault is not None)


@on_each_device
def test_dense_cotangent_is_right_for_a_dense_one(device):
    assert all(agreement("correlation", "dense-cotangent", device))


@on_each_device
@pytest.mark.parametrize("kernel_size", [1, 2, 3])
def test_surplus_threads_write_k_times_the_columns(kernel_size, device):
    case = make_case("conv", device, {"dims": 1, "kernel_size": kernel_size}, fault="surplus-threads")
    x, weight, bias = case.tensors
    # Zeros follow the image, so that what the surplus threads copy shows against the NaNs.
    image = torch.cat([x, x.new_zeros(kernel_size, *x.shape[1:])])[:1]
    with NanAllocations() as allocations:
        (output,) = case.call(image, weight, bias)
    columns = allocations.buffers[0]
    assert (~columns.isnan()).sum() == kernel_size * (columns.numel() - 2 * MARGIN)
    assert_close(output, torch.conv1d(x, weight, bias))

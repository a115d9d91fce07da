"""Lie groups, differentiable optimisers, quantisers, spiking neurons, a compressor and reversible layers.

The answers are model-labelled, and confirm.py checks them.
"""

import os

# Each worker would spend seconds compiling loops that take microseconds at these sizes.
os.environ["NUMBA_DISABLE_JIT"] = "1"

import pypose
import torch
import torchcomp
import torchopt
from brevitas.function import ops_ste
from cases import Case, normal
from pytorch_revgrad import RevGrad
from reformer_pytorch.reversible import ReversibleSequence
from spikingjelly.activation_based import quantize, surrogate
from spikingjelly.timing_based import functional as timing
from torchopt.accelerated_op import AdamOp


def rotate_points(rotation, points):
    return pypose.so3(rotation).Exp().Act(points)


def relative_pose(first, second):
    return (pypose.se3(0.5 * first).Exp().Inv() @ pypose.se3(0.5 * second).Exp()).Log().tensor()


def similarity_action(similarity, points):
    return pypose.sim3(similarity).Exp().Act(points)


def adam_step(first_moment, second_moment, gradient):
    return AdamOp(inplace=False)(first_moment * 1, second_moment**2 + 0.1, gradient * 1, 3)[2]


def ridge_optimality(weights, data, targets):
    return data.mT @ (data @ weights - targets) + weights


def ridge_solution(start, data, targets):
    return torch.linalg.solve(data.mT @ data + torch.eye(len(start), dtype=data.dtype), data.mT @ targets)


def implicit_ridge(data, targets):
    solve = torchopt.linear_solve.solve_cg(rtol=1e-10)
    implicit = torchopt.diff.implicit.custom_root(ridge_optimality, argnums=(1, 2), solve=solve)
    return implicit(ridge_solution)(data.new_zeros(2), data, targets)


def straight_through_round(x):
    return ops_ste.round_ste(x)


def absolute_value(x):
    return ops_ste.abs_binary_sign_grad(x)


def atan_spike(x):
    return surrogate.ATan()(x)


def masked_clamp(x):
    return quantize.clamp(x, -1.5, 1.5)


def tempotron_peak(times, weights):
    connections, offsets = torch.tensor([0, 1, 2, 0]), torch.tensor([0, 4])
    return timing.tempotron(10 * times.sigmoid(), connections, offsets, 0.2 * weights.sigmoid(), 50.0)[0]


def compressor(gain, state, attack, release):
    return torchcomp.compressor_core(gain.sigmoid(), state.sigmoid(), attack.sigmoid(), release.sigmoid())


def reversible_with_dropout(x):
    torch.manual_seed(7)
    block = [torch.nn.Sequential(torch.nn.Tanh(), torch.nn.Dropout(0.3)), torch.nn.Softplus()]
    return ReversibleSequence(torch.nn.ModuleList([torch.nn.ModuleList(block)]))(x)


def gradient_reversal(x):
    return RevGrad()(x)


OPS = [
    Case("pypose", rotate_points, normal((2, 3), (2, 3)), "float32"),
    Case("pypose", relative_pose, normal((2, 6), (2, 6))),
    Case(
        "pypose",
        similarity_action,
        normal((2, 7), (2, 3)),
        defect="The backward cuts the left Jacobian's series short, which costs percents at these angles.",
    ),
    Case("torchopt", adam_step, normal((2, 3), (2, 3), (2, 3))),
    Case("torchopt", implicit_ridge, normal((3, 2), (3,))),
    Case("brevitas", straight_through_round, normal((3, 4)), "float32", allow="surrogate"),
    Case("brevitas", absolute_value, normal((3, 4)), "float32"),
    Case("spikingjelly", atan_spike, normal((3, 4)), "float32", allow="surrogate"),
    Case("spikingjelly", masked_clamp, normal((3, 4))),
    Case("spikingjelly", tempotron_peak, normal((4,), (2, 3))),
    Case("torchcomp", compressor, normal((2, 5), (2,), (2,), (2,)), "float32"),
    Case("reformer-pytorch", reversible_with_dropout, normal((1, 3, 4))),
    Case("pytorch-revgrad", gradient_reversal, normal((3, 4)), allow="surrogate"),
]

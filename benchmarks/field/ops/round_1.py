"""Sparse attention, wavelets, rotations, a recursive filter and reversible layers.

The answers are model-labelled, and confirm.py checks them.
"""

import entmax
import pytorch_wavelets
import revtorch
import roma
import sparsemax
import torch
import torchlpc
from cases import Case, normal
from efficientnet_pytorch.utils import MemoryEfficientSwish


def entmax15(x):
    return entmax.entmax15(x, dim=-1)


def entmax_learned_alpha(x, alpha):
    return entmax.entmax_bisect(x, 1.1 + 0.8 * alpha.sigmoid())


def entmax15_loss(x):
    return entmax.entmax15_loss(x, torch.tensor([1, 4, 0]))


def sparsemax_middle_axis(x):
    return sparsemax.Sparsemax(dim=1)(x)


def wavelet_analysis(x, mode):
    low, (high,) = pytorch_wavelets.DWT1DForward(J=1, wave="db2", mode=mode).to(x.dtype)(x)
    return low, high


def dwt_zero_padded(x):
    return wavelet_analysis(x, "zero")


def dwt_symmetric(x):
    return wavelet_analysis(x, "symmetric")


def inverse_dwt(low, high):
    return pytorch_wavelets.DWT1DInverse(wave="db2").to(low.dtype)((low, [high]))


def scattering(x):
    return pytorch_wavelets.ScatLayer().to(x.dtype)(x)


def nearest_rotation(matrix):
    return roma.special_procrustes(matrix)


def all_pole_filter(x, coefficients, state):
    return torchlpc.sample_wise_lpc(x, 0.3 * coefficients, state)


def reversible_tanh(x):
    blocks = [revtorch.ReversibleBlock(torch.nn.Tanh(), torch.nn.Softplus()) for _ in range(2)]
    return revtorch.ReversibleSequence(torch.nn.ModuleList(blocks), eagerly_discard_variables=False)(x)


def swish(x):
    return MemoryEfficientSwish()(x)


OPS = [
    Case("entmax", entmax15, normal((3, 5)), "float32"),
    Case("entmax", entmax_learned_alpha, normal((3, 5), (3, 1))),
    Case("entmax", entmax15_loss, normal((3, 5))),
    Case("sparsemax", sparsemax_middle_axis, lambda: [0.4 * torch.randn(2, 4, 3, dtype=torch.float64)]),
    Case("pytorch-wavelets", dwt_zero_padded, normal((1, 2, 9))),
    Case(
        "pytorch-wavelets",
        dwt_symmetric,
        normal((1, 2, 9)),
        defect="The backward crops the padding, and does not fold its gradient back into the edges.",
    ),
    Case(
        "pytorch-wavelets",
        inverse_dwt,
        normal((1, 2, 5), (1, 2, 5)),
        defect="With the low band frozen, the high band gets no gradient.",
    ),
    Case("pytorch-wavelets", scattering, normal((1, 1, 4, 6)), "float32"),
    Case("roma", nearest_rotation, normal((2, 3, 3)), "float32"),
    Case("torchlpc", all_pole_filter, normal((2, 6), (2, 6, 2), (2, 2))),
    Case("revtorch", reversible_tanh, normal((3, 4))),
    Case("efficientnet-pytorch", swish, normal((3, 4)), "float32"),
]

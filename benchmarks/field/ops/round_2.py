"""Structured linear algebra, implicit solvers, optimal transport, dynamic programs and invertible layers.

The answers are model-labelled, and confirm.py checks them.
"""

import os

# Each worker would spend seconds compiling loops that take microseconds at these sizes.
os.environ["NUMBA_DISABLE_JIT"] = "1"

import linear_operator
import memcnn
import ot
import pysdtw
import torch
import torch_struct
import xitorch.integrate
import xitorch.linalg
from cases import Case, normal
from linear_operator.operators import ToeplitzLinearOperator


def positive_definite(factor):
    return factor @ factor.mT + torch.eye(len(factor), dtype=factor.dtype)


def toeplitz_product(column, x):
    return ToeplitzLinearOperator(column) @ x


def structured_solve(factor, rhs):
    return linear_operator.solve(positive_definite(factor), rhs)


def pivoted_cholesky(factor):
    return linear_operator.pivoted_cholesky(positive_definite(factor), rank=2)


def operator_solve(factor, rhs):
    matrix = xitorch.LinearOperator.m(positive_definite(factor), is_hermitian=True)
    return xitorch.linalg.solve(matrix, rhs, method="custom_exactsolve")


def bell(x, width):
    return torch.exp(-((x * width) ** 2))


def quadrature(upper, width):
    return xitorch.integrate.quad(
        bell, torch.zeros_like(upper), upper, params=(width,), n=8, bck_options={"n": 8}
    )


def lowest_eigenpairs(factor):
    matrix = xitorch.LinearOperator.m(positive_definite(factor), is_hermitian=True)
    values, vectors = xitorch.linalg.symeig(matrix, neig=2)
    return values, vectors**2


def earth_movers(source, target, costs):
    return ot.emd2(source.softmax(0), target.softmax(0), costs**2)


def matrix_root(factor):
    return ot.backend.get_backend(factor).sqrtm(positive_definite(factor))


def sparsemax_semiring(scores):
    return torch_struct.SparseMaxSemiring.sum(0.3 * scores)


def checkpointed_log_product(a, b):
    return torch_struct.CheckpointSemiring(torch_struct.LogSemiring).matmul(a, b)


def invertible_coupling(x):
    coupling = memcnn.AdditiveCoupling(torch.nn.Tanh(), torch.nn.Softplus())
    return memcnn.InvertibleModuleWrapper(coupling, keep_input=True)(x)


def coupling_behind_a_layer(x):
    return invertible_coupling(x.tanh())


def soft_dtw(x, y):
    return pysdtw.SoftDTW(gamma=1.0, use_cuda=False)(x, y)


OPS = [
    Case("linear_operator", toeplitz_product, normal((4,), (4, 2)), "float32"),
    Case("linear_operator", structured_solve, normal((3, 3), (3, 2))),
    Case("linear_operator", pivoted_cholesky, normal((3, 3))),
    Case("xitorch", operator_solve, normal((3, 3), (3, 1))),
    Case(
        "xitorch",
        quadrature,
        normal((1,), (2,)),
        defect="The backward raises if the integrand has no parameter that requires grad.",
    ),
    Case("xitorch", lowest_eigenpairs, normal((3, 3)), "float32"),
    Case("POT", earth_movers, normal((3,), (4,), (3, 4))),
    Case("POT", matrix_root, normal((3, 3)), "float32"),
    Case(
        "torch-struct",
        sparsemax_semiring,
        normal((3, 4)),
        defect="The forward subtracts the weights' norm, and the backward is that of half its square.",
    ),
    Case(
        "torch-struct",
        checkpointed_log_product,
        normal((2, 3), (3, 2)),
        defect="The backward raises if either input is frozen.",
    ),
    Case(
        "memcnn",
        invertible_coupling,
        normal((3, 4)),
        defect="The backward writes its input's .grad and returns it too, so a leaf gets it twice.",
    ),
    Case("memcnn", coupling_behind_a_layer, normal((3, 4))),
    Case("pysdtw", soft_dtw, normal((2, 3, 2), (2, 4, 2))),
]

import math

import pytest
import torch

from gradcheck_cli.checks.derivative.data import MeasureDerivative
from gradcheck_cli.checks.derivative.probes.projection import check_projections
from gradcheck_cli.checks.derivative.probes.setup import GradientSetup
from gradcheck_cli.checks.facts import Arithmetic, WiderForward
from gradcheck_cli.isolation.messages import Point
from gradcheck_cli.isolation.pulse import Pulse
from gradcheck_cli.numerics import noise
from gradcheck_cli.numerics.jacobians import Jacobians
from gradcheck_cli.numerics.line import Line
from gradcheck_cli.numerics.noise import NoiseSource
from gradcheck_cli.numerics.slopes import adaptive_slopes
from gradcheck_cli.numerics.vector_op import VectorOp
from gradcheck_cli.ops.flat_op import FlatOp, Slot
from gradcheck_cli.ops.under_test import OpUnderTest
from gradcheck_cli.rounding.formats import FLOAT32

POINTS = torch.linspace(0.3, 2.9, 40, dtype=torch.float64)


def forward_noise(vector_op):
    return NoiseSource.forward(vector_op).measure()


def vector_op_of(function, x):
    flat = FlatOp(lambda x: (function(x),), (x.clone().requires_grad_(),), (Slot("x", 0),))
    return VectorOp(OpUnderTest(flat, Pulse()))


@pytest.mark.parametrize(
    ("inner", "name"),
    [
        (torch.float64, "float64"),
        (torch.float32, "float32"),
        (torch.half, "float16"),
        (torch.bfloat16, "bfloat16"),
    ],
)
def test_noise_shows_the_arithmetic_inside(inner, name):
    noise = forward_noise(vector_op_of(lambda x: x.to(inner).exp().double(), POINTS))
    assert noise.apparent_format().name == name


def test_kinks_and_curvature_are_not_noise():
    noise = forward_noise(vector_op_of(lambda x: (40 * x).sin().abs(), POINTS))
    assert noise.apparent_format().name == "float64"


@pytest.mark.parametrize(
    ("dtype", "widest"), [(torch.float64, 1e-7), (torch.float32, 1e-3), (torch.half, 0.1)]
)
def test_error_bars_cover_the_true_slope_and_are_narrow(dtype, widest):
    vector_op = vector_op_of(torch.sin, POINTS.to(dtype))
    sigma = forward_noise(vector_op).sigma
    slopes = adaptive_slopes(
        Jacobians(vector_op), torch.arange(len(POINTS)), sigma, enough=0.0, short_steps=False
    )
    error, bar = (slopes.value.diagonal() - vector_op.x.cos()).abs(), slopes.bar.diagonal()
    assert (error <= 2 * bar).all()
    assert bar.median() < widest


@pytest.mark.parametrize("factor", [1.0, 1.2])
def test_a_kink_neither_makes_a_gap_nor_hides_one(factor):
    def function(x):
        y = (x - 1.01).abs() + 2 * x
        return y.detach() + factor * (y - y.detach())

    vector_op = vector_op_of(function, torch.tensor([1.0], dtype=torch.float64))
    gap = Line(vector_op, 0, 0).sample(0.1).gap(sigma=1e-16)
    assert (gap.least > 0) == (factor != 1.0)


def test_a_bend_is_located_and_a_curve_is_not_taken_for_one():
    def break_in(function):
        vector_op = vector_op_of(function, torch.tensor([1.0], dtype=torch.float64))
        line = Line(vector_op, 0, 0)
        samples = line.sample(0.1)
        return line.find_break(samples.t, samples.a, line.slope)

    bend = break_in(lambda x: (x - 1.033).abs())
    assert math.isclose(bend.offset, 0.033, abs_tol=1e-5)
    assert (bend.before, bend.after) == (-1, 1)
    assert break_in(lambda x: (30 * x).sin()) is None


@pytest.mark.parametrize("seed", range(12))
def test_a_loss_that_is_smooth_by_chance_gets_no_step_too_short_to_show_an_error(seed):
    x = torch.randn(4096, generator=torch.Generator().manual_seed(seed))
    own = Jacobians(vector_op_of(lambda x: x.sin().mean() + 7, x))
    no_float64 = WiderForward(Arithmetic(FLOAT32), None, runs_wider=False)
    request = MeasureDerivative(Point(1, "float32", seed), 1e-3, no_float64, with_resolution=False)
    assert check_projections(GradientSetup(request, own))[0].uncertainty < 0.05


@pytest.mark.parametrize("rows", [slice(None), slice(3, 4)], ids=["dense", "one row"])
@pytest.mark.parametrize(("inner", "name"), [(torch.float32, "float32"), (torch.bfloat16, "bfloat16")])
def test_a_sample_of_a_large_gradient_shows_its_arithmetic(monkeypatch, rows, inner, name):
    monkeypatch.setattr(noise, "_MOST_FOLLOWED", 64)
    monkeypatch.setattr(noise, "_SAMPLE", 8)
    x = torch.rand(256, 16, generator=torch.Generator().manual_seed(0), dtype=torch.float64) + 1
    measured = NoiseSource.backward(vector_op_of(lambda x: x[rows].to(inner).exp().double(), x)).measure()
    assert measured.apparent_format().name == name and measured.sigma.count_nonzero() <= 2 * 64

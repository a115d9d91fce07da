import os
import random
import time

import torch


class _Custom(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, forward, backward, materialize):
        ctx.set_materialize_grads(materialize)
        ctx.save_for_backward(x)
        ctx.formula = backward
        return forward(x)

    @staticmethod
    def backward(ctx, g):
        return ctx.formula(g, *ctx.saved_tensors), None, None, None


def custom(x, forward, backward, materialize=True):
    return _Custom.apply(x, forward, backward, materialize)


def only_float32(x):
    if x.dtype != torch.float32:
        raise TypeError("only float32 is supported")


def sine(x, factor=1.0):
    return custom(x, torch.sin, lambda g, x: factor * g * x.cos())


def float32_sine(x, factor=1.0):
    only_float32(x)
    return sine(x, factor)


def sine_off_at(x, index):
    def backward(g, x):
        result = g * x.cos()
        result[tuple(index)] *= 1.05
        return result

    return custom(x, torch.sin, backward)


def sine_off_past(x, limit):
    return sine(x, 1.0 if x.shape[-1] <= limit else 0.5)


def no_last_column(x):
    return custom(x, torch.exp, lambda g, x: torch.nn.functional.pad((g * x.exp())[..., :-1], (0, 1)))


def relu(x):
    return x.relu()


def rounded(x):
    return x.round()


def straight_through(x):
    return custom(x, torch.round, lambda g, x: g)


def trips_over_none(x):
    return custom(x, lambda x: 1.1 * x, lambda g, x: g * 1.1, materialize=False)


def index_first(x):
    return x.argmax(), x.sin()


def wrong_in_float32_and_hangs_in_float16(x):
    if x.dtype == torch.float16:
        time.sleep(600)
    return sine(x, 2.0)


def dropout(x):
    return torch.nn.functional.dropout(x, 0.5)


def shuffled_sum(x):
    def backward(g, x):
        terms = [g * k / 7 for k in range(1, 40)]
        random.SystemRandom().shuffle(terms)
        return sum(terms)

    return custom(x, lambda x: x * sum(k / 7 for k in range(1, 40)), backward)


def sign(x):
    """Its backward returns a tensor that has no storage."""
    return x.sgn()


def narrow_output(x, factor):
    return sine(x, factor).half()


def masked_logits(dtype, device, size):
    logits = torch.randn(size, dtype=dtype, device=device)
    logits[::2] = -torch.inf
    return (logits.requires_grad_(),)


def softmax(x, factor):
    return custom(x, torch.clone, lambda g, x: factor * g).softmax(0)


def saturated_softmax(x):
    return (x + x.new_tensor([60.0, 0, 0, 0, 0, 0])).softmax(0)


def bias_before_centring(x, bias, lossy):
    """The bias's gradient is zero: its terms cancel, in a new order each time."""

    def backward(g, bias):
        terms = list(g)
        random.SystemRandom().shuffle(terms)
        return sum(terms[lossy:]).view(1)

    shifted = x + custom(bias, lambda bias: bias.expand_as(x).clone(), backward)
    return (shifted - shifted.mean()).tanh()


def transposed_input(dtype, device):
    return (torch.randn(3, 4, dtype=dtype, device=device).T.requires_grad_(),)


def square_in_memory_order(x):
    return custom(x, torch.square, lambda g, x: 2 * g * x.as_strided(x.shape, (x.shape[1], 1)))


def constant_in_disguise(x):
    return custom(x, lambda x: x.sin() ** 2 + x.cos() ** 2, lambda g, x: 0 * g)


def float32_mean_square(x, lost):
    only_float32(x)
    return custom(x, lambda x: x.square().mean(), lambda g, x: 2 * g * x / (len(x) - lost))


def float32_polyline(x):
    """A parabola in 64 straight pieces a unit, whose slope is a fine staircase."""
    only_float32(x)
    left = (64 * x).floor() / 64
    return 10 + left * left + (2 * left + 1 / 64) * (x - left)


def float32_logsumexp(x, factor):
    only_float32(x)
    return custom(x, lambda x: x.logsumexp(0), lambda g, x: factor * g * x.softmax(0))


def log(x):
    return x.log()


def exp_that_aborts_below(x, least):
    if x.min() < least:
        os.abort()
    return x.exp()


def sine_beside_an_unused_cast(x):
    x.detach().bfloat16()
    return sine(x, 1.01)


def fine_staircase(x):
    return x + (1000 * x).round() / 1000


def wrong_series_near_zero(x):
    only_float32(x)
    return custom(x, torch.sin, lambda g, x: g * x.cos().where(x.abs() > 1e-4, 0.5))


def relu_with_a_spike(x):
    return custom(x, torch.relu, lambda g, x: g * ((x > 0) + 5 * (x == 0)))


def steep_log_clamped(x):
    return custom(x, torch.log, lambda g, x: g / x.clamp(min=0.003))


def with_a_doubled_loss(x):
    return x.tanh(), custom(x, lambda x: x.square().sum(), lambda g, x: 4 * g * x)


def random_backward(x):
    return custom(x, torch.sin, lambda g, x: g * x.cos() * (random.random() > 0.2))


_buffer = {}


def one_buffer_for_all_gradients(x):
    return custom(
        x, torch.sin, lambda g, x: torch.mul(g, x.cos(), out=_buffer.setdefault(x.dtype, g.clone()))
    )


def loses_a_row_of_the_jacobian(x):
    """Only one-hot cotangents meet this, and only the first time."""

    def backward(g, x):
        lost = g[2] == 1 and _buffer.setdefault("lost", g) is g
        return g * x.cos() * (not lost)

    return custom(x, torch.sin, backward)


def unwritten_index(x):
    index = torch.empty(3, dtype=torch.int64)
    index[:2] = 1
    return x.sin(), index


def skips_a_zero_cotangent(x):
    return custom(x, torch.sin, lambda g, x: g * x.cos() if g.any() else torch.empty_like(x))


def minimum_into_empty(x):
    return custom(x, lambda x: torch.empty_like(x).fmin(-x.exp()), lambda g, x: -g * x.exp())


def confident_cross_entropy(x):
    return torch.nn.functional.cross_entropy(x, torch.tensor([0]))


def sigmoid(x):
    return x.sigmoid()


def gelu(x):
    return torch.nn.functional.gelu(x)


def layer_norm(x):
    return torch.nn.functional.layer_norm(x, x.shape)


def subnormal_gradient(x):
    return x * 1e-3 * 1e-3

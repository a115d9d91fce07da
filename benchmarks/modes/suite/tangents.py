"""Ops that define a jvp, or refuse to."""

import torch
import torch.nn.functional as F

EPS = 1e-6


def _save(ctx, *tensors):
    ctx.save_for_backward(*tensors)
    ctx.save_for_forward(*tensors)


def _swish_slope(x):
    gate = torch.sigmoid(x)
    return gate * (1 + x * (1 - gate))


class Swish(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x * torch.sigmoid(x)

    @staticmethod
    def setup_context(ctx, inputs, output):
        _save(ctx, *inputs)

    @staticmethod
    def backward(ctx, grad):
        return grad * _swish_slope(*ctx.saved_tensors)

    @staticmethod
    def jvp(ctx, tangent):
        return tangent * _swish_slope(*ctx.saved_tensors)


def _inverse_rms(x):
    return torch.rsqrt(x.square().mean(-1, keepdim=True) + EPS)


def _through_rms(vector, x):
    unit = x * _inverse_rms(x)
    return _inverse_rms(x) * (vector - unit * (vector * unit).mean(-1, keepdim=True))


class RMSNorm(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x, weight):
        return x * _inverse_rms(x) * weight

    @staticmethod
    def setup_context(ctx, inputs, output):
        _save(ctx, *inputs)

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return _through_rms(grad * weight, x), (grad * x * _inverse_rms(x)).sum_to_size(weight.shape)

    @staticmethod
    def jvp(ctx, of_x, of_weight):
        x, weight = ctx.saved_tensors
        return _through_rms(of_x, x) * weight + x * _inverse_rms(x) * of_weight


class RMSNormConstantWeight(RMSNorm):
    """Wrong in forward mode: the weight's tangent is left out."""

    @staticmethod
    def jvp(ctx, of_x, of_weight):
        x, weight = ctx.saved_tensors
        return _through_rms(of_x, x) * weight


def _through_softmax(vector, p):
    return p * (vector - (vector * p).sum(-1, keepdim=True))


class TemperedSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(x, temperature):
        return (x / temperature).softmax(-1)

    @staticmethod
    def setup_context(ctx, inputs, output):
        _save(ctx, output)
        ctx.temperature = inputs[1]

    @staticmethod
    def backward(ctx, grad):
        return _through_softmax(grad, *ctx.saved_tensors) / ctx.temperature, None

    @staticmethod
    def jvp(ctx, tangent, _):
        return _through_softmax(tangent, *ctx.saved_tensors) / ctx.temperature

    @classmethod
    def vmap(cls, info, in_dims, x, temperature):
        return cls.apply(x.movedim(in_dims[0], 0), temperature), 0


class TemperedSoftmaxColdTangent(TemperedSoftmax):
    """Wrong in forward mode: the tangent is not divided by the temperature."""

    @staticmethod
    def jvp(ctx, tangent, _):
        return _through_softmax(tangent, *ctx.saved_tensors)


def _emphasize(x, strength):
    return x - strength * F.pad(x, (1, 0))[..., :-1]


class PreEmphasisTransposedTangent(torch.autograd.Function):
    """Wrong in forward mode: the jvp is a copy of backward, which applies the filter's transpose."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x, strength):
        return _emphasize(x, strength)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.strength = inputs[1]

    @staticmethod
    def backward(ctx, grad):
        return _emphasize(grad.flip(-1), ctx.strength).flip(-1), None

    @staticmethod
    def jvp(ctx, tangent, _):
        return _emphasize(tangent.flip(-1), ctx.strength).flip(-1)


class TopK(torch.autograd.Function):
    """Returns indices too, which have no tangent."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x, k):
        return tuple(x.topk(k))

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.mark_non_differentiable(output[1])
        _save(ctx, inputs[0], output[1])

    @staticmethod
    def backward(ctx, grad, _):
        x, indices = ctx.saved_tensors
        return torch.zeros_like(x).scatter(-1, indices, grad), None

    @staticmethod
    def jvp(ctx, tangent, _):
        return tangent.gather(-1, ctx.saved_tensors[1]), None


def _or_zero(vector):
    return 0 if vector is None else vector


class Polar(torch.autograd.Function):
    """Takes None for a cotangent or a tangent that is absent."""

    generate_vmap_rule = True

    @staticmethod
    def forward(radius, angle):
        return radius * angle.cos(), radius * angle.sin()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.set_materialize_grads(False)
        _save(ctx, *inputs)

    @staticmethod
    def backward(ctx, to_x, to_y):
        radius, angle = ctx.saved_tensors
        to_x, to_y, cos, sin = _or_zero(to_x), _or_zero(to_y), angle.cos(), angle.sin()
        return to_x * cos + to_y * sin, radius * (to_y * cos - to_x * sin)

    @staticmethod
    def jvp(ctx, of_radius, of_angle):
        radius, angle = ctx.saved_tensors
        outward, around, cos, sin = _or_zero(of_radius), radius * _or_zero(of_angle), angle.cos(), angle.sin()
        return outward * cos - around * sin, outward * sin + around * cos


class LambertW(torch.autograd.Function):
    """Iterates until it has converged, and says that it has neither a jvp nor a batching rule."""

    @staticmethod
    def forward(x):
        w = x.log1p()
        for _ in range(30):
            w, last = w / (1 + w) * (1 + (x / w).log()), w
            if torch.equal(w, last):
                break
        return w

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs, output)

    @staticmethod
    def backward(ctx, grad):
        x, w = ctx.saved_tensors
        return grad * w / (x * (1 + w))

    @staticmethod
    def jvp(ctx, tangent):
        raise NotImplementedError("LambertW has no forward-mode derivative")

    @staticmethod
    def vmap(info, in_dims, x):
        raise RuntimeError("LambertW does not support vmap; stack the inputs instead")

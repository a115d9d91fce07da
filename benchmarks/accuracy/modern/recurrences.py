"""Gated linear recurrences over packed documents, and the selective scan. Time is the first axis."""

import torch
from fusion import backward_of, draw, leaves


def packed_documents(dtype, device):
    """Two documents and a padded step, with one gate stuck open and one stuck shut."""
    gate, x = draw(10, 4), draw(10, 4)
    gate[:, 0] += 12
    gate[:, 1] -= 12
    x[9] = 0
    return *leaves(dtype, device, gate, x), (torch.arange(10, device=device) != 6)[:, None]


def state_space(dtype, device):
    """Steps from 1e-3 to 1, and a padded last position."""
    u, delta = draw(8, 3), 10 ** (-3 * torch.rand(8, 3, dtype=torch.float64))
    u[7] = 0
    return leaves(dtype, device, u, delta, -0.5 - draw(3, 4).abs(), draw(8, 4), draw(8, 4))


def _scan(decay, drive):
    states = [drive[0]]
    for a, b in zip(decay[1:], drive[1:], strict=True):
        states.append(a * states[-1] + b)
    return torch.stack(states)


def _adjoint(decay, g):
    return _scan(decay.roll(-1, 0).flip(0), g.flip(0)).flip(0)


def _previous(states):
    return torch.cat([torch.zeros_like(states[:1]), states[:-1]])


def min_gru_plain(gate, x, carry):
    return _scan(gate.sigmoid() * carry, (-gate).sigmoid() * x)


def _min_gru_gradients(adjoint, gate, x, carry):
    before = _previous(min_gru_plain(gate, x, carry)) * carry
    to_x = adjoint * (-gate).sigmoid()
    return to_x * gate.sigmoid() * (before - x), to_x


@backward_of(min_gru_plain)
def min_gru(g, gate, x, carry):
    """Right: neither the state nor its gradient crosses a document's start."""
    return _min_gru_gradients(_adjoint(gate.sigmoid() * carry, g), gate, x, carry)


@backward_of(min_gru_plain)
def min_gru_leaks(g, gate, x, carry):
    """The reverse scan leaves out the reset, so gradient leaks into the previous document."""
    return _min_gru_gradients(_adjoint(gate.sigmoid(), g), gate, x, carry)


def _discretise(u, delta, a, b):
    decay = (delta[..., None] * a).exp()
    return decay, _scan(decay, (delta * u)[..., None] * b[:, None])


def selective_scan_plain(u, delta, a, b, c):
    return (_discretise(u, delta, a, b)[1] * c[:, None]).sum(-1)


def _selective_backward(g, u, delta, a, b, c, delta_sees_decay):
    decay, states = _discretise(u, delta, a, b)
    adjoint = _adjoint(decay, g[..., None] * c[:, None])
    to_drive, to_decay = (adjoint * b[:, None]).sum(-1), adjoint * _previous(states)
    to_exponent = to_decay * decay
    return (
        to_drive * delta,
        to_drive * u + ((to_exponent if delta_sees_decay else to_decay) * a).sum(-1),
        (to_exponent * delta[..., None]).sum(0),
        (adjoint * (delta * u)[..., None]).sum(1),
        (g[..., None] * states).sum(1),
    )


@backward_of(selective_scan_plain, only=torch.float32)
def selective_scan(g, *inputs):
    """Right."""
    return _selective_backward(g, *inputs, delta_sees_decay=True)


@backward_of(selective_scan_plain)
def selective_scan_first_order(g, *inputs):
    """The step's gradient differentiates exp(delta * a) as a, which is close for small steps."""
    return _selective_backward(g, *inputs, delta_sees_decay=False)

"""FLA's short convolution, from where it lay before release 0.6."""

import preload  # noqa: F401

# isort: split
from fla.modules.convolution import causal_conv1d


def short_convolution(x, weight, bias):
    return causal_conv1d(x, weight, bias, activation="silu")[0]

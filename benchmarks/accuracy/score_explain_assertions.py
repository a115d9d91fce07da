"""Scores `explain` on assert_close's real messages, for gradients that are right and for ones with a bug.

Each op's gradient is computed in a narrow dtype and compared with float64's, at common tolerances.
"""

import argparse
from collections import Counter
from itertools import product

import torch
from suites import print_table
from torch.nn import functional

from gradcheck_cli.explain import explain_text

VERDICTS = ("precision", "inconclusive", "wrong-gradient")
# Each is differentiated with respect to its first argument.
OPS = {
    "gelu": (functional.gelu, [(64, 512)]),
    "tanh": (torch.tanh, [(64, 512)]),
    "softmax": (lambda x: x.softmax(-1), [(64, 512)]),
    "norm, input": (lambda x, w: functional.layer_norm(x, w.shape, w), [(64, 512), (512,)]),
    "norm, weight": (lambda w, x: x * x.square().mean(-1, True).rsqrt() * w, [(256,), (2048, 256)]),
    "linear": (lambda x, w: (x @ w / 8).sin(), [(256, 64), (64, 64)]),
    "relu layer": (lambda x, w, b: (x @ w / 8 + b).relu(), [(512, 64), (64, 64), (64,)]),
    "attention": (lambda q, k, v: (q @ k.mT / 8).softmax(-1) @ v, [(2, 128, 64)] * 3),
}
TOLERANCES = [
    (None, None),
    (1e-5, 1e-5),
    (1e-4, 1e-4),
    (1e-3, 1e-3),
    (1e-2, 0),
    (1e-2, 1e-2),
    (5e-2, 5e-2),
    (0.1, 0.1),
]


def zeroed_tail(gradient, share):
    flat = gradient.flatten().clone()
    flat[-max(1, int(share * len(flat))) :] = 0
    return flat.view_as(gradient)


CHANGES = {
    "Right": lambda gradient: gradient,
    "Doubled": lambda gradient: 2 * gradient,
    "Off by 10%": lambda gradient: 1.1 * gradient,
    "A term missing": lambda gradient: gradient + 0.3 * gradient.roll(1, -1),
    "Last quarter unwritten": lambda gradient: zeroed_tail(gradient, 1 / 4),
    "Last 1% unwritten": lambda gradient: zeroed_tail(gradient, 0.01),
}


def gradient_of(function, inputs, dtype):
    first, *others = (tensor.to(dtype) for tensor in inputs)
    output = function(first.requires_grad_(), *others)
    cotangent = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).bfloat16()
    return torch.autograd.grad(output, first, cotangent.to(dtype))[0].detach()


def messages(seed):
    for (name, (function, shapes)), dtype in product(
        OPS.items(), (torch.float32, torch.float16, torch.bfloat16)
    ):
        torch.manual_seed(seed)
        inputs = [torch.randn(shape).to(dtype).double() for shape in shapes]
        actual = gradient_of(function, inputs, dtype)
        expected = gradient_of(function, inputs, torch.float64).to(dtype)
        for (change, changed), (atol, rtol) in product(CHANGES.items(), TOLERANCES):
            try:
                torch.testing.assert_close(changed(actual), expected, atol=atol, rtol=rtol)
            except AssertionError as error:
                yield change, f"{name}, {dtype}", f"assert_close(x.grad, expected)\nAssertionError: {error}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--mistakes", action="store_true", help="print each message that is read wrongly")
    options = parser.parse_args()
    counts = {change: Counter() for change in CHANGES}
    for change, case, text in messages(options.seed):
        (failure,) = explain_text(text)
        counts[change][failure.verdict] += 1
        if options.mistakes and failure.verdict == ("wrong-gradient" if change == "Right" else "precision"):
            print(f"- {change}, {case}, {failure.confidence}:", *text.splitlines()[3:])
    rows = [
        (change, *(str(n) for n in (count.total(), *(count[v] for v in VERDICTS))))
        for change, count in counts.items()
    ]
    print_table(("Gradient", "Failures", *(f"`{verdict}`" for verdict in VERDICTS)), rows)


if __name__ == "__main__":
    main()

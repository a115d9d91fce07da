"""What a kernel's own test does: compares its output and gradients with its reference's, once."""

import importlib
import sys

import torch


def results(function, inputs):
    torch.manual_seed(1)
    output = function(*inputs)
    return output, *torch.autograd.grad(output, inputs, torch.randn_like(output))


def main():
    op = importlib.import_module(f"released_{sys.argv[1]}")
    torch.manual_seed(0)
    inputs = op.make_inputs(torch.float32, "cuda")
    torch.testing.assert_close(
        results(op.kernel, inputs), results(op.reference, inputs), atol=1e-4, rtol=1e-4
    )
    print("agrees")


if __name__ == "__main__":
    main()

"""Checks each answer of a round with plain torch in float64, and exits with 1 if one does not hold.

It uses nothing of gradcheck-doctor. Planted faults are checked too, since one might change nothing.
"""

import argparse
import math
import sys
import warnings

import torch
from cases import cases_of, hand_written_node

# Wide enough for an op that computes in float32, and a quarter of the smallest planted fault.
STEP, BAR = 1e-4, 5e-3


def flat(outputs):
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    return torch.cat([output.reshape(-1) for output in outputs])


def gradients(call, inputs, cotangent, frozen=None):
    leaves = [t.detach().requires_grad_(t.requires_grad and at != frozen) for at, t in enumerate(inputs)]
    flat(call(*leaves)).backward(cotangent)
    found = {at: t.grad for at, t in enumerate(leaves) if t.requires_grad}
    return {at: torch.zeros_like(inputs[at]) if g is None else g.clone() for at, g in found.items()}


def slopes(call, inputs, cotangent, at):
    def moved(step):
        stepped = [(t + step if i == at else t.clone()) for i, t in enumerate(inputs)]
        return flat(call(*stepped)).detach() @ cotangent

    steps = STEP * torch.eye(inputs[at].numel(), dtype=torch.float64).view(-1, *inputs[at].shape)
    return torch.stack([moved(step) - moved(-step) for step in steps]).view(inputs[at].shape) / (2 * STEP)


def strided(tensor):
    return torch.stack([tensor.detach()] * 2, -1)[..., 0].requires_grad_(tensor.requires_grad)


def errors(case, seed):
    """The largest error of a gradient, over its largest entry, in each way of calling the op."""
    torch.manual_seed(seed)
    inputs = case.inputs(torch.float64)
    cotangent = torch.randn_like(flat(case.call(*inputs)))
    truth = {at: slopes(case.call, inputs, cotangent, at) for at, t in enumerate(inputs) if t.requires_grad}
    ways = {"plain": (inputs, None), "strided": ([strided(t) for t in inputs], None)}
    ways |= {f"frozen:{at}": (inputs, at) for at in truth if len(truth) > 1}

    def error(given, frozen):
        try:
            found = gradients(case.call, given, cotangent.clone(), frozen)
        except Exception:
            return math.inf
        return max(float((g - truth[at]).abs().max() / truth[at].abs().max()) for at, g in found.items())

    return {way: error(*how) for way, how in ways.items()}


def stock_outcome(case):
    torch.manual_seed(0)
    try:
        return torch.autograd.gradcheck(case.call, case.inputs(torch.float64)) and "passes"
    except Exception as error:
        return f"fails ({str(error)[:45]!r})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("round")
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    doubtful = []
    for name, case in cases_of(parser.parse_args().round).items():
        function, inputs = case.arguments()
        assert hand_written_node(function(*inputs)), f"{name} has no hand-written backward"
        by_seed = [max((error, way) for way, error in errors(case, seed).items()) for seed in (0, 1)]
        wrong = bool(case.defect) or case.allow == "surrogate"
        if any((not error < BAR) != wrong for error, _ in by_seed):
            doubtful.append(name)
        if not case.planted:
            print(f"{name}: error {max(by_seed)[0]:.0e} ({max(by_seed)[1]}); gradcheck {stock_outcome(case)}")
    print("Answers that do not hold:", ", ".join(doubtful) or "none")
    return 1 if doubtful else 0


if __name__ == "__main__":
    sys.exit(main())

"""The same call, again and again."""

from __future__ import annotations

import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from gradcheck_cli.checks.script_parts import Case, Named, backward, difference, forward, run
from gradcheck_cli.ops.generators import seed_generators
from gradcheck_cli.ops.tensors import signed_like

OTHER_SCALE = 0.8  # makes other inputs where no seed does; near 1, so that they stay in the op's domain
LAST_CALL = 32  # an op's state may take many calls to show


def seeded_run(case: Case) -> Named:
    seed_generators(0)
    return run(case)


def repeats_differ(case: Case, runs: int, tolerance: float) -> str | None:
    torch.set_num_threads(max(2, torch.get_num_threads()))  # one thread cannot race
    first = run(case)
    differences = [difference(first, run(case)) for _ in range(runs - 1)]
    size, name = max(differences)
    print(f"{sum(size > 0 for size, _ in differences)} of {runs - 1} repeats differ from the first call.")
    return f"on the same inputs, the {name} varies by {size:.3g} of its size." if size > tolerance else None


def _within_one_graph(case: Case, other: Case) -> dict[str, Named]:
    seed_generators(0)
    tensors = case.copies()
    outputs = forward(case, tensors)
    backward(outputs, tensors, signed_like(outputs, 0))
    twice = backward(outputs, tensors, signed_like(outputs, 0))
    seed_generators(0)
    outputs = forward(case, tensors)
    forward(other, other.copies())
    return {
        "in a second backward through one graph": twice,
        "with another forward before its backward": backward(outputs, tensors, signed_like(outputs, 0)),
    }


def history_matters(case: Case, other: Case, tolerance: float) -> str | None:
    """Tests whether earlier calls change a result.

    `other` is the op on other inputs. The script starts itself again, to call that one first.
    """
    if not difference(case.tensors, other.tensors)[0]:
        other = Case(other.call, other.copies())
        for tensor in other.tensors.values():
            tensor.detach().mul_(OTHER_SCALE if tensor.requires_grad else 1)
    other = Case(case.call, other.tensors)
    if sys.argv[1:2] == ["--other-first"]:
        torch.save((seeded_run(other), seeded_run(case)), sys.argv[2])
        sys.exit()
    with tempfile.TemporaryDirectory() as folder:
        saved = Path(folder) / "results.pt"
        subprocess.run([sys.executable, __file__, "--other-first", saved], check=True)
        other_first, second = torch.load(saved)
    first, other_second = seeded_run(case), seeded_run(other)
    comparisons = [
        ("after a call on other inputs", first, second),
        ("after a call on other inputs", other_first, other_second),
        *((f"in call {number}", first, seeded_run(case)) for number in range(3, LAST_CALL + 1)),
        *((when, first, results) for when, results in _within_one_graph(case, other).items()),
    ]
    for when, expected, results in comparisons:
        size, name = difference(expected, results)
        if size > tolerance:
            return f"{when}, the {name} is {size:.3g} of its size away from a fresh process's."
    return None

"""Scores gradcheck-doctor on emulated fused kernels, beside the two tests that kernel authors write.

It exits with 1 if it gets any op wrong. A defect is missed unless it is called one.
"""

import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1] / "accuracy"))

from score import doctor_answers, is_right, verdict_scores
from suites import Answer, print_table, read_suite

from gradcheck_cli.ops.load import open_source
from gradcheck_cli.ops.under_test import pull_back

SUITE = Path(__file__).with_name("suite")


def results(call, tensors, seed, wide=False):
    """The floating outputs and the gradients. Cotangents are normal, and exact in any dtype."""
    leaves = [t.detach().float() if wide and t.is_floating_point() else t.detach() for t in tensors]
    for leaf, tensor in zip(leaves, tensors, strict=True):
        leaf.requires_grad_(tensor.requires_grad)
    outputs = [output for output in call(*(leaf.clone() for leaf in leaves)) if output.requires_grad]
    values, generator = (
        [output.detach().clone() for output in outputs],
        torch.Generator().manual_seed(seed + 99),
    )
    cotangents = [torch.randn(o.shape, generator=generator).bfloat16().to(o.dtype) for o in outputs]
    return values + pull_back(outputs, [leaf for leaf in leaves if leaf.requires_grad], cotangents)


def passes_assert_close(own, plain, exact):
    try:
        torch.testing.assert_close(
            own, [theirs.to(mine.dtype) for mine, theirs in zip(own, plain, strict=True)]
        )
    except AssertionError:
        return False
    return True


def passes_flash_rule(own, plain, exact):
    """Each largest error is at most twice the plain version's own, against the reference in float32."""
    rows = zip(own, plain, exact, strict=True)
    return all((a - truth).abs().max() <= 2 * (b - truth).abs().max() + 1e-5 for a, b, truth in rows)


RULES = {"`assert_close` at its defaults": passes_assert_close, "FlashAttention's rule": passes_flash_rule}


def baseline_answers(plan):
    factory, passed = open_source(plan.source), dict.fromkeys(RULES, True)
    for seed in plan.seeds:
        flat = factory(plan.dtypes[0], "cpu", plan.swept_choices()[0], seed)
        own, plain = (results(call, flat.tensors, seed) for call in (flat.call, flat.reference))
        exact = results(flat.reference, flat.tensors, seed, wide=True)
        passed = {title: passed[title] and bool(rule(own, plain, exact)) for title, rule in RULES.items()}
    return {title: Answer("pass" if ok else "defect", not ok) for title, ok in passed.items()}


def main():
    suite = read_suite(SUITE)
    answers = {"gradcheck-doctor": doctor_answers(suite, jobs=2), **{title: {} for title in RULES}}
    for plan in [] if "--no-baselines" in sys.argv else suite.plans:
        for title, answer in baseline_answers(plan).items():
            answers[title][plan.name] = answer
    rows = [
        (title, *verdict_scores([(found[name], truth) for name, truth in suite.truths.items()])[:2])
        for title, found in answers.items()
        if found
    ]
    print_table(("Method", "Defects missed", "Correct ops blamed"), rows)
    ours = answers["gradcheck-doctor"]
    mistakes = [name for name, truth in suite.truths.items() if not is_right(ours[name], truth)]
    for name in mistakes:
        print(f"- {name}: expected {suite.truths[name]}, got {ours[name]}. {ours[name].summary}")
    return 1 if mistakes else 0


if __name__ == "__main__":
    sys.exit(main())

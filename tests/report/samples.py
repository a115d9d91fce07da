"""Invented results that use every part of the model."""

from dataclasses import replace

from gradcheck_cli.results.catalog import entry_for
from gradcheck_cli.results.model import ErrorMap, Finding, Fix, FixSettings, OpResult, Run, StepCurve, Trial

ENVIRONMENT = {"torch": "2.13.0", "device": "cpu", "python": "3.11.7", "gradcheck_doctor": "0.1.0"}
AWKWARD = "[red]<b>&\"'`|*_:smile:%0A,\x1b[2J\x00\u202e\udc80]]>\n::error::```é"


def trial(seed=0, outcome="pass", **changes):
    return replace(Trial("gradcheck", "float64", 1e-6, 1e-5, 1e-3, 0.0, seed, {}, outcome), **changes)


def result(label="pass", name="op", **changes):
    verdict, _, cause = label.partition("/")
    entry = entry_for(verdict, cause or None)
    findings = (
        [] if verdict in ("pass", "skipped") else [Finding(verdict, entry.cause, entry.defect, entry.meaning)]
    )
    return replace(OpResult(name, verdict, entry.cause, entry.defect, findings), **changes)


def run_of(*ops, interrupted=False):
    return Run(ENVIRONMENT, list(ops), interrupted)


KINK = result(
    "precision/kink",
    "warp-float32",
    findings=[
        Finding(
            "precision",
            "kink",
            False,
            "flow[1, 4, 2, 0] = 0.99962 lies 3.8e-4 from a bend, inside the step of 1e-3.",
            ["The slope is 0.0041 on its left and -0.0018 on its right, and the backward gives 0.0041."],
            input="flow",
            input_index=1,
            element=[1, 4, 2, 0],
            check="gradcheck",
            dtype="float32",
            seed=1,
            output=17,
            curve=StepCurve(
                [1e-7, 1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 0.1], [0.3, 0.02, 3e-3, 2e-4, 0.4, 0.7, 0.7], eps=1e-3
            ),
        )
    ],
    trials=[
        *(
            trial(seed, "pass" if seed % 3 - 1 else "mismatch", dtype="float32", eps=1e-3)
            for seed in range(10)
        ),
        *(trial(seed) for seed in range(10)),
    ],
    fix=Fix(
        "Check in float64 with a small step.",
        FixSettings("float64", 1e-6, 1e-5, 1e-3, 1e-12),
        passed=20,
        tried=20,
        detects=0.01,
        call="inputs = [x.detach().double().requires_grad_() for x in inputs]\n"
        "torch.autograd.gradcheck(fn, inputs, eps=1e-6, atol=1e-5, rtol=1e-3, nondet_tol=1e-12)",
    ),
    reproduce="gradcheck-doctor run 'my specs/warping.yaml' --only warp-float32 --device cpu --seed 1",
    expect="precision",
    device="cpu",
    resolution=2e-4,
    declared_at="spec.yaml:4",
    seconds=1.5,
)

WRONG = result(
    "wrong-gradient/value",
    "pad-swap",
    findings=[
        Finding(
            "wrong-gradient",
            "value",
            True,
            "The gradient of image is off by 31% on its border.",
            [
                "The backward gives 0.52 where the slope is 0.83 ± 2e-9.",
                "Only the first and last rows are off.",
            ],
            input="image",
            input_index=0,
            element=[0, 7, 3],
            location="ops.py:41",
            params={"cols": 33},
            boundary=["fails from cols=33"],
            curve=StepCurve([1e-8, 1e-6, 1e-4, 1e-2], [0.31, 0.31, 0.31, 0.33], eps=1e-6),
            input_map=ErrorMap(
                "image[..., i, :]", "image[..., j]", [[0.31] * 8, *[[0.0] * 8] * 4, [0.002] * 8]
            ),
            jacobian_map=ErrorMap(
                "image", "output", [[0.31 * (row == column) for column in range(20)] for row in range(12)]
            ),
        ),
        Finding("nondeterminism", "reordering", False, "Repeats differ by 2 units of rounding."),
    ],
    trials=[
        trial(seed, outcome, params={"cols": cols}, detail=None if outcome == "pass" else "Jacobian mismatch")
        for cols, outcome in ((1, "pass"), (32, "not-reentrant"), (33, "mismatch"))
        for seed in range(3)
    ],
    fix=Fix("Look at the padding in the backward. No tolerance will help."),
    reproduce="gradcheck-doctor run spec.yaml --only pad-swap",
    notes=["float16 is refused by the op."],
    declared_at="spec.yaml:12",
)

EVERYTHING = run_of(
    KINK,
    WRONG,
    result("pass", "softplus", trials=[trial(seed) for seed in range(10)], resolution=1e-9, device="cpu"),
    result("error/timeout", "solver", trials=[trial(0, "timeout")]),
    result("skipped", "fused", notes=["CUDA is not available."], expect="memory"),
)


def with_text_everywhere(text):
    error_map = ErrorMap(text, text, [[1.0, 0.0]])
    finding = Finding(
        "memory", "crash", True, text, [text], text, 0, [0], f"{text}:3", {text: text}, "gradcheck", text,
        boundary=[text], input_map=error_map, jacobian_map=error_map,
    )  # fmt: skip
    op = OpResult(
        text, "memory", "crash", True, [finding],
        [trial(0, "crash", params={text: text}, detail=text), trial(0, dtype=text)],
        Fix(text, call=text), text, text, text, [text], declared_at=f"{text}:1",
    )  # fmt: skip
    return Run({"torch": text, text: text}, [op])

"""The installed torch's own messages, so that a change in their wording shows here."""

import ast
import inspect

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.autograd.function import once_differentiable
from torch.nn import functional

from gradcheck_cli.explain import explain_log, explain_text
from gradcheck_cli.results.model import label
from tests.explain import provoked
from tests.explain.failing import at, checking, log_of, op, tensor

MATRIX = torch.arange(1.0, 10.0, dtype=torch.float64).reshape(3, 3)
doubled = op(torch.sin, lambda x, g: 2 * g * x.cos())
noisy = op(torch.sin, lambda x, g: g * (x.cos() + 1e-9 * torch.rand_like(x)))


class FirstOrderOnly(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    @once_differentiable
    def backward(ctx, cotangent):
        return cotangent * ctx.saved_tensors[0].cos()


MISMATCHES = {
    "factor": (checking(doubled), "wrong-gradient/value"),
    "factor, elided": (checking(doubled, 50), "wrong-gradient/value"),
    "factor, float32": (checking(doubled, 8, dtype=torch.float32), "wrong-gradient/value"),
    "factor, fast mode": (checking(doubled, fast_mode=True), "wrong-gradient/value"),
    "one per cent": (checking(op(torch.sin, lambda x, g: 1.01 * g * x.cos())), "wrong-gradient/value"),
    "sign": (checking(op(torch.sin, lambda x, g: -g * x.cos())), "wrong-gradient/value"),
    "other formula": (checking(op(torch.sin, lambda x, g: g * x.sin())), "wrong-gradient/value"),
    "other formula, float32": (
        checking(op(torch.sin, lambda x, g: g * x.sin()), 8, dtype=torch.float32),
        "wrong-gradient/value",
    ),
    "zero": (checking(op(torch.sin, lambda x, g: 0 * g)), "wrong-gradient/value"),
    "zero, float32": (
        checking(op(torch.sin, lambda x, g: 0 * g), dtype=torch.float32),
        "wrong-gradient/value",
    ),
    "straight through": (checking(op(torch.round, lambda x, g: g)), "wrong-gradient/value"),
    "transposed": (checking(op(lambda x: MATRIX @ x, lambda x, g: MATRIX @ g), 3), "wrong-gradient/value"),
    "no conjugate": (
        checking(op(torch.sin, lambda x, g: g * x.cos()), dtype=torch.complex128),
        "wrong-gradient/value",
    ),
    "forward mode": (
        checking(op(torch.sin, lambda x, g: g * x.cos(), lambda x, t: -t * x.cos()), check_forward_ad=True),
        "wrong-gradient/value",
    ),
    "first order only": (checking(FirstOrderOnly.apply, check=gradgradcheck), "wrong-gradient/contract"),
    "detached": (checking(lambda x: x.detach().sin()), "wrong-gradient/contract"),
    "nan backward": (at(lambda x: torch.where(x > 0, x.sqrt(), x), [-1.0, 2.0]), "wrong-gradient/non-finite"),
    "outside the domain": (at(torch.sqrt, [-1.0, 2.0]), "error/domain"),
    "stray bytes": (checking(op(torch.sin, lambda x, g: g * x.cos() + 3e200)), "memory/uninitialized"),
    "float32": (checking(torch.sin, dtype=torch.float32), "precision/roundoff"),
    "float32, elided": (checking(torch.tanh, 50, dtype=torch.float32), "precision/roundoff"),
    "float32, dense": (checking(lambda x: x.softmax(0), dtype=torch.float32), "precision/roundoff"),
    "float32, linear": (checking(lambda x: 3 * x, dtype=torch.float32), "precision/roundoff"),
    "float32, fast mode": (checking(torch.sin, dtype=torch.float32, fast_mode=True), "precision/roundoff"),
    "float16": (checking(torch.sin, dtype=torch.float16), "precision/roundoff"),
    "hidden cast": (checking(lambda x: x.float().sin().double()), "precision/downcast"),
    "bend": (at(torch.relu, [0.0, 1.0, -1.0, 2.0]), "precision/kink"),
    "tie": (at(lambda x: x.max(0).values, [1.0, 1.0, 0.0]), "precision/kink"),
    "jump": (at(lambda x: x + x.floor(), [0.5, 1.0, 1.5, 2.5]), "precision/kink"),
    "large step": (
        lambda: gradcheck(lambda x: (2 * x).sin() + x, (tensor(6),), eps=0.1),
        "precision/truncation",
    ),
    "dropout": (checking(functional.dropout, 6), "nondeterminism/randomness"),
    "noise": (checking(lambda x: x + torch.rand_like(x), 50), "nondeterminism/randomness"),
    "dropout, float32": (checking(functional.dropout, 6, dtype=torch.float32), "nondeterminism/randomness"),
}


@pytest.mark.parametrize(("action", "expected"), MISMATCHES.values(), ids=MISMATCHES)
def test_the_numbers_of_a_mismatch_give_its_cause(action, expected):
    (failure,) = explain_text(log_of(action))
    assert (failure.symptom, label(failure), failure.count) == ("jacobian-mismatch", expected, 1)
    assert failure.confidence != "high"


def backward_of(function):
    return lambda: function(tensor(3)).sum().backward()


def changed_in_place():
    y = tensor(3).exp()
    y += 1
    y.sum().backward()


def anomalous():
    with torch.autograd.detect_anomaly():
        (-tensor(3).abs()).sqrt().sum().backward()


def differentiated_twice():
    x = tensor(3)
    (gradient,) = torch.autograd.grad(FirstOrderOnly.apply(x).square().sum(), x, create_graph=True)
    gradient.sum().backward()


def in_deterministic_mode():
    torch.use_deterministic_algorithms(True)
    try:
        torch.zeros(3).put_(torch.tensor([0, 0]), torch.ones(2))
    finally:
        torch.use_deterministic_algorithms(False)


def undeclared_write():
    @torch.library.custom_op("explain_tests::scribble", mutates_args=())
    def scribble(x: torch.Tensor) -> torch.Tensor:
        return x.add_(1).clone()

    torch.library.opcheck(scribble, (torch.ones(2),), test_utils="test_schema")


CONTRACT = ("backward-contract", "wrong-gradient/contract")
MISSING = ("backward-contract", "error/exception")
OTHERS = {
    "not reentrant": (checking(noisy), "not-reentrant", "nondeterminism"),
    "ignores a zero cotangent": (
        checking(op(torch.sin, lambda x, g: g * x.cos() + 1e-7)), *CONTRACT
    ),
    "undefined cotangent": (checking(op(torch.sin, lambda x, g: g * x.cos(), materialize=False)), *CONTRACT),
    "batched": (
        checking(op(torch.sin, lambda x, g: torch.tensor(g.tolist()) * x.cos()), check_batched_grad=True),
        "backward-contract", "error/exception",
    ),
    "too many gradients": (backward_of(op(torch.sin, lambda x, g: (g, g))), *CONTRACT),
    "wrong shape": (backward_of(op(torch.sin, lambda x, g: g[:2])), *CONTRACT),
    "changed in place": (changed_in_place, *CONTRACT),
    "differentiated twice": (differentiated_twice, *CONTRACT),
    "opcheck": (undeclared_write, *CONTRACT),
    "no jvp": (checking(doubled, check_forward_ad=True, check_backward_ad=False), *MISSING),
    "no derivative": (backward_of(lambda x: torch.special.zeta(x, 2.0)), *MISSING),
    "anomaly mode": (anomalous, "non-finite", "wrong-gradient/non-finite"),
    "deterministic mode": (in_deterministic_mode, "no-deterministic-kernel", "nondeterminism"),
    "out of memory": (lambda: torch.empty(2**60, dtype=torch.uint8), "out-of-memory", "error/out-of-memory"),
}  # fmt: skip


@pytest.mark.parametrize(("action", "symptom", "expected"), OTHERS.values(), ids=OTHERS)
def test_torchs_other_errors(action, symptom, expected):
    (failure,) = explain_text(log_of(action))
    assert (failure.symptom, label(failure), failure.count) == (symptom, expected, 1)


def test_indices_and_settings_are_those_printed():
    def action():
        gradcheck(lambda x, y: x + doubled(y), (tensor(2), tensor(2)), eps=1e-5, atol=1e-4, rtol=0.02)

    (failure,) = explain_text(log_of(action))
    assert (failure.output_index, failure.input_index) == (0, 1)
    assert failure.setup.settings == {"eps": 1e-5, "atol": 1e-4, "rtol": 0.02}
    assert failure.setup.dtype == "float64"


def test_the_tolerance_for_nondeterminism_comes_from_the_message():
    (failure,) = explain_text(log_of(checking(noisy, nondet_tol=1e-14)))
    assert failure.setup.settings == {"nondet_tol": 1e-14}
    assert (failure.cause, failure.confidence) == (None, "low")


def test_the_ops_own_exception_gets_a_note():
    explanation = explain_log(log_of(checking(lambda x: x @ MATRIX)))
    assert explanation.failures == []
    assert "says nothing about a gradient" in explanation.notes[0].claim


PROVOKED = provoked.GRADCHECK | provoked.ENGINE | provoked.CHECKPOINTS | provoked.OPCHECK


@pytest.mark.parametrize(("action", "expected", "advice"), PROVOKED.values(), ids=PROVOKED)
def test_each_message_of_autograd_gets_its_own_advice(action, expected, advice):
    (failure,) = explain_text(log_of(action))
    assert (label(failure), failure.count) == (expected, 1)
    assert advice in " ".join(failure.next_steps)


def words_of(expression):
    """A message as its source spells it, with 0 for whatever is computed."""
    match expression:
        case ast.Constant(value=str(text)):
            return text
        case ast.JoinedStr(values=parts):
            return "".join(map(words_of, parts))
        case ast.BinOp(left=left, right=right):
            return words_of(left) + words_of(right)
    return "0"


def test_every_message_in_gradchecks_source_is_known():
    # Some can be raised only by a faulty op in C++, since the engine mends or refuses the fault first.
    raised = [
        node.exc
        for node in ast.walk(ast.parse(inspect.getsource(inspect.getmodule(gradcheck))))
        if isinstance(node, ast.Raise) and isinstance(node.exc, ast.Call)
    ]
    messages = {words_of(call.args[0]) for call in raised if call.func.id != "AssertionError"}
    spelled_out = [
        text for text in messages if " " in text and not text.startswith("Expected inputs to be non")
    ]
    assert len(spelled_out) > 20
    assert [text for text in spelled_out if not explain_text(f"GradcheckError: {text}")] == []


def nan_from_a_library_call():
    with torch.autograd.detect_anomaly():
        scaled = functional.normalize(tensor(3) * 0, dim=0, eps=0)
        scaled.sum().backward()


def written_after_it_was_saved():
    with torch.autograd.detect_anomaly():
        saved = tensor(3).exp()
        saved.add_(1).sum().backward()


@pytest.mark.parametrize("action", [nan_from_a_library_call, written_after_it_was_saved])
@pytest.mark.parametrize("order", ["warning first", "warning last", "warning alone"])
def test_anomaly_mode_gives_the_users_line_of_the_forward(action, order):
    text = log_of(action)
    warning, _, error = text.partition("Traceback (most recent call last)")
    texts = {"warning first": warning + error, "warning last": error + warning, "warning alone": warning}
    (failure,) = explain_text(texts[order])
    assert failure.location == f"{__file__}:{action.__code__.co_firstlineno + 2}"
    assert failure.evidence[-1].quotes[-1].text.startswith(("scaled =", "saved ="))


def test_nan_in_a_backward_suggests_a_scan():
    assert "gradcheck-doctor scan" in " ".join(explain_text(log_of(anomalous))[0].next_steps)

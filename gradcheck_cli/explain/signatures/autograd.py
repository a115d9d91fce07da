"""The errors of autograd's engine and of deterministic mode."""

from __future__ import annotations

from gradcheck_cli.explain.anomaly import WARNING
from gradcheck_cli.explain.failure import Guess
from gradcheck_cli.explain.signatures.signature import Signature, breach

NO_DETERMINISTIC_KERNEL = Signature(
    "no-deterministic-kernel", "Deterministic mode met an op that has no deterministic kernel.",
    (
        "does not have a deterministic implementation",
        "is not deterministic because it uses cublas",
        "defaults to a non-deterministic algorithm",
        "deterministic (?:gpu|xla) implementation of .{1,120}? is not (?:currently |yet )?(?:available|supp)",
    ),
    Guess(
        "nondeterminism", None, "medium",
        "The named kernel may sum in another order on each run. That says nothing against its gradient.",
        ("error",),
        "Pass warn_only=True to torch.use_deterministic_algorithms, or run that op on the CPU. For cuBLAS, "
        "set CUBLAS_WORKSPACE_CONFIG=:4096:8.",
    ),
)  # fmt: skip

# Counts only in a log that holds no known error.
ANOMALY_WARNING = Signature(
    "backward-contract", "A backward failed in anomaly mode.", (WARNING,),
    Guess(
        "error", "exception", "low",
        "The warning shows where the op was called. What went wrong is in the error that follows it.",
        ("wrong-gradient",), "Fix that error in the backward of the op that is called there.",
    ),
)  # fmt: skip

SIGNATURES = (
    NO_DETERMINISTIC_KERNEL,
    Signature(
        "backward-contract", "The backward returns the wrong number of gradients.",
        (
            "returned an (?:incorrect|invalid) number of gradients",
            "invalid number of gradients - expected",
            "returned a gradient different than none at position",
            "returned a non-none gradient for an input that was not passed",
            "expected the return from backward to be of the same structure",
            "bwd (?:rule|function) must produce an output with the same",
            "vjp rule must produce an output with the same",
            "num gradients \\d{1,4} generated for op",
        ),
        Guess(
            "wrong-gradient", "contract", "high",
            "Autograd counted what the backward returned against the forward's arguments.", ("error",),
            "Return one value for each argument of forward, in order, with None for all that is no tensor.",
        ),
    ),
    breach(
        "The backward returns a gradient of the wrong shape, type or device.",
        "Autograd checks each gradient against the input that it belongs to.",
        "Check the order of the returned gradients, and sum each over the broadcast dimensions.",
        r"invalid gradient at index (?P<input>\d{1,6})",
        "gradient of input \\S{1,40} has shape",
        r"expected variable or none \(got",
        "expected (?:tensor|variable) or none, but got",
    ),
    Signature(
        "backward-contract", "A tensor that the backward needs was changed in place.",
        (
            "needed for gradient computation has been modified",
            " is a view and (?:is being|its base or another view of its base has been) modified inplace",
            "variable that requires grad (?:is being|has been) used in an in-place operation",
            "leaf variable has been moved into the graph interior",
            "a view was created in (?:no_grad|inference) mode and (?:is being|its base)",
        ),
        Guess(
            "wrong-gradient", "contract", "medium",
            "Autograd saw the write and refused to go on. It may be in the op or in the code around it.",
            ("error",),
            "Clone before the write, or declare it with ctx.mark_dirty. "
            "torch.autograd.set_detect_anomaly(True) shows where the tensor was saved.",
        ),
        traces=("modified by an inplace operation",),
    ),
    breach(
        "The backward cannot be differentiated.",
        "A second derivative was asked of an op that declares only a first.",
        "Write the backward in differentiable ops or as a Function of its own, or drop the second "
        "derivative.",
        "trying to differentiate twice a function",
        "does not currently support double backward",
    ),
    Signature(
        "backward-contract", "The op has no formula for this derivative.",
        (
            r"derivative for .{1,120}? is not implemented",
            "derivative (?:is )?not (?:yet )?implemented",
            "you must implement (?:either )?the backward",
            "is not differentiable (?:with respect to argument|wrt running_mean)",
            "does not support automatic differentiation",
            r"does not support 3rd\+ order derivatives",
            "backward (?:is )?(?:not |un)(?:yet )?(?:supported|implemented) for",
            "but no autograd formula was registered",
            "double backwards? is not supported(?! for)",
            "differentiation rule for \\S{1,80} not implemented",
            "no gradient defined for operation",
        ),
        Guess(
            "error", "exception", "medium",
            "The derivative is missing rather than wrong, so nothing was compared.", ("wrong-gradient",),
            "Implement or register the derivative, or use a backend of the op that has it.",
        ),
    ),
    Signature(
        "backward-contract", "The backward ran twice over a graph that was already freed.",
        ("trying to backward through the graph a second time",),
        Guess(
            "error", "exception", "medium",
            "A gradient check runs the backward many times, so no part of the graph may be freed or reused.",
            ("wrong-gradient", "nondeterminism"),
            "Build the whole graph inside the checked function, and pass retain_graph=True to any backward "
            "that the op runs itself.",
        ),
    ),
    Signature(
        "backward-contract", "An output is not connected to the inputs.",
        ("does not require grad and does not have a grad_fn", "appears to not have been used in the graph"),
        Guess(
            "error", "exception", "low",
            "The graph is cut somewhere between them.", ("wrong-gradient",),
            "Look for detach(), .data, NumPy or no_grad in the forward, and for a second derivative taken "
            "without create_graph=True.",
        ),
    ),
    Signature(
        "non-finite", "Anomaly mode found NaN in a gradient.",
        (r"returned nan values in its (?P<output>\d{1,4})th output",),
        Guess(
            "wrong-gradient", "non-finite", "low",
            "The named backward is the first to return NaN. It may also have been given values at the edge "
            "of its domain, or ones that had overflowed.",
            ("error", "precision"),
            "Check first that this op's inputs and outputs are finite.",
        ),
    ),
    Signature(
        "non-finite", "The checked function's output holds NaN or infinity.",
        (r"func_out = \(?tensor\(\[{0,6} ?-?(?:nan|inf)\b",),
        Guess("error", "domain", "medium", "pytest shows it among gradcheck's variables.", ("memory",)),
        vague=True,
    ),
    Signature(
        "non-finite", "A gradient holds NaN or infinity.",
        (
            r"invalid value \((?:nan|inf)\) encountered in",
            "tensor had (?:nan|inf) values",
            "nan is detected on backward computation",
            "gradients? (?:contains?|has|have|is|are) (?:nan|inf|non-finite)s?\\b",
            "nans? (?:detected |found )?in (?:the )?gradient",
            "non-finite gradient",
            "for gradients from parameters is non-finite",
            r"grad ?[:=]? ?tensor\(\[{0,6} ?(?:[-\d.e+]{1,20}, ){0,20}-?(?:nan|inf)\b",
        ),
        Guess(
            "inconclusive", None, "low",
            "The text does not show whether the forward was still finite.", ("wrong-gradient", "error"),
            "Check first that the op's inputs and outputs are finite.",
        ),
        needs=r"grad|backward|vjp|jvp",
        vague=True,
    ),
    ANOMALY_WARNING,
)  # fmt: skip

"""The failures of torch.library.opcheck, raised or in the dictionary that it returns."""

from __future__ import annotations

from gradcheck_cli.explain.failure import Guess
from gradcheck_cli.explain.signatures.signature import Signature, refusal

_FAILED = r"(?: failed with|': \w{0,40}(?:error|exception)\()"
_TRACEABLE = "Build it from ops that can be traced, and wrap each raw kernel in a custom op of its own."

SIGNATURES = (
    Signature(
        "backward-contract", "opcheck found that the op's autograd registration is wrong.",
        (
            rf"test_autograd_registration{_FAILED}(?!.{{0,3}}autograd_registration_check: n)",
            "operator does not have an autograd kernel defined",
            "mismatched requires_grad-ness of outputs",
        ),
        Guess(
            "wrong-gradient", "contract", "medium",
            "Autograd or torch.compile would get another gradient than the op's own.", ("error",),
            "Register the backward with torch.library.register_autograd.",
        ),
    ),
    Signature(
        "backward-contract", "opcheck found that the op does not keep to its schema.",
        (
            rf"test_schema{_FAILED}(?=.{{0,200}}(?:alias|mutat|directly return))",
            "is not defined (?:as mutable but was mutated|to alias output but was aliasing)",
            "are not allowed to directly return inputs",
            r"outputs \d{1,4} and \d{1,4} alias unexpectedly",
            "may not alias any inputs to this custom operator",
        ),
        Guess(
            "wrong-gradient", "contract", "medium",
            "Autograd trusts the schema, so a write or an alias that it omits can corrupt gradients.",
            ("error",),
            "List the written arguments in mutates_args, and clone any input that the op returns.",
        ),
    ),
    Signature(
        "backward-contract", "opcheck found that the op's fake kernel does not describe the real one.",
        (
            "found mismatched tensor metadata",
            "mismatch in (?:outputs_alias_inputs|outputs_are_inputs|outputs_alias_each_other) check",
            "mismatch in number of returns",
            "mismatched number of tensor outputs",
        ),
        Guess(
            "wrong-output", "contract", "medium",
            "torch.compile plans its code from the fake kernel, so it would misread the real result.",
            ("error",),
            "Make the fake kernel return the shapes, strides and dtypes that the real one does.",
        ),
        mode="compile",
    ),
    Signature(
        "backward-contract", "opcheck got other outputs from the traced op than from the eager one.",
        ("outputs of the operator are different in eager-mode",),
        Guess(
            "wrong-output", "value", "low",
            "Tracing misses something that the op does. An op that does not repeat fails in the same way.",
            ("nondeterminism", "precision"), _TRACEABLE,
        ),
        mode="compile",
    ),
    Signature(
        "backward-contract", "opcheck got other gradients from the traced op than from the eager one.",
        ("gradients of the operator are different in eager-mode",),
        Guess(
            "wrong-gradient", "contract", "low",
            "Tracing misses something that the backward does. A backward that does not repeat, or rounds "
            "differently, fails in the same way.",
            ("nondeterminism", "precision"), _TRACEABLE,
        ),
        mode="compile",
    ),
    refusal(
        "The op cannot be traced.", "It has no fake kernel, which torch.compile and opcheck need.",
        "Add one with torch.library.register_fake.",
        "there was no fake impl registered for",
        r"unsupportedoperatorexception(?::|\(func=)",
        "but there was no (?:fake|abstract) impl or meta kernel registered",
        mode="compile",
    ),
    refusal(
        "opcheck refused the call.", "It takes one operator, and inputs of which one requires a gradient.",
        "Pass an overload such as torch.ops.ns.op.default, with the arguments that the message asks for.",
        "autograd_registration_check: (?:no inputs have|nyi devices)",
        r"opcheck\(op, \.\.\.\): (?:op must be|if you specify one of)",
        "opcheck can only test operators without overloads",
        "expected test_utils to be subset of",
    ),
    Signature(
        "backward-contract", "opcheck could not trace the op.",
        (rf"test_(?:faketensor|aot_dispatch_\w{{6,7}}){_FAILED}",),
        Guess(
            "error", "exception", "low",
            "The fake kernel or the backward raised while it was traced. The eager gradient may be right.",
            ("wrong-gradient", "nondeterminism"),
            "Keep .item(), data_ptr() and branches on values out of the fake kernel and the backward, and "
            "wrap the backward's raw kernel in a custom op of its own.",
        ),
        vague=True,
        mode="compile",
    ),
    Signature(
        "backward-contract", "opcheck failed on the op.",
        (r"opcheck\(op, \.\.\.\): \w{1,40} failed", "test generated by generate_opcheck_tests"),
        Guess(
            "error", "exception", "low",
            "opcheck tests how an op is registered and traced. It does not test the gradient's values.",
            ("wrong-gradient", "nondeterminism"),
            "Mend the error above this one, which opcheck only passes on.",
        ),
        vague=True,
    ),
)  # fmt: skip

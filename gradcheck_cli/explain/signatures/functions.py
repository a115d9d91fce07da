"""The errors of an autograd.Function that is declared wrongly, or is used in a mode that it lacks."""

from __future__ import annotations

from gradcheck_cli.explain.failure import Guess
from gradcheck_cli.explain.signatures.signature import Signature, breach, refusal

_DECLARATION = "The autograd.Function is not declared as autograd requires."

SIGNATURES = (
    refusal(
        _DECLARATION, "Autograd could not call it.",
        "Give it a static forward and one static backward, and call it through .apply.",
        "legacy autograd function with non-static forward method",
        "you must implement the forward function for custom",
        "implementing both 'backward' and 'vjp'",
    ),
    refusal(
        _DECLARATION, "It saves something that autograd cannot keep.",
        "Save only tensors, and set other values as attributes of ctx. Save input.view_as(input) for an "
        "input that is also returned.",
        "save_for_backward can only save (?:variables|tensors)",
        "save_for_forward expects all arguments to be tensors",
        "an input that has been returned as-is as output is being saved",
        "saved_tensors can only be accessed once",
        "saved tensor that has been detached in-place",
    ),
    breach(
        "The op's in-place writes break autograd's rules.",
        "Autograd could not keep track of the changed tensor.",
        "Return every input that ctx.mark_dirty names, or write into a new tensor.",
        "some elements marked as dirty during the forward method were not returned",
        "can only mark variables as dirty",
        "mark_dirty only accepts",
        "if your function modifies inplace an input that is a view of another tensor",
        "backward calculation is triggered with a negative slope",
    ),
    breach(
        "The op's jvp breaks forward mode's rules.",
        "Autograd checks each tangent against the output that it belongs to.",
        "Return one tangent like each output. Where the forward returns a view or writes in place, do "
        "the same to the tangent.",
        "function's jvp returned (?:an invalid number of forward gradients|a gradient at position)",
        "an inplace custom function is not (?:modifying|returning) the forward mode gradients",
        "but the jvp is not returning a view",
        "trying to set a forward gradient that has a different size",
        "forward ad gradient has dtype mismatch",
        mode="forward",
    ),
    refusal(
        "The op has no formula for forward mode.", "The derivative is missing rather than wrong.",
        "Add a jvp to the op, or pass check_forward_ad=False if it need not work in forward mode.",
        "you must implement the jvp",
        "trying to use forward ad with",
        "jvp is not implemented for the c",
        mode="forward",
    ),
    refusal(
        "The op cannot run under torch.func's transforms.", "It lacks a rule that they need.",
        "Move the use of ctx from forward into setup_context, and set generate_vmap_rule=True or write a "
        "vmap method that returns the outputs and their batch dimensions.",
        "it must override the setup_context staticmethod",
        r"you tried to vmap over \S{1,120}, but it",
        "you must either override the vmap staticmethod",
        "vmap staticmethod (?:returned an incompatible|to have two returns)",
        mode="vmap",
    ),
    Signature(
        "backward-contract", "A checkpoint's second forward was not the same as its first.",
        (
            "recomputed values for the following tensors have different metadata",
            "a different number of tensors was saved during the original forward",
            "trying to save more tensors during recomputation",
            "encountered during backward,? but not found in storage",
            "an error happened while unpacking tensors; dumping logs",
        ),
        Guess(
            "nondeterminism", "state", "medium",
            "The recomputation took another path, or made other shapes or dtypes. Something that the forward "
            "reads changed between the two runs.",
            ("error",),
            "Look for a cache, counter or flag that the first run changes, for random numbers from outside "
            "torch, and for autocast that differs. checkpoint(..., debug=True) lists both runs' ops.",
        ),
        mode="checkpoint",
    ),
    refusal(
        "The op does not work under a checkpoint.",
        "A checkpoint hands out each saved tensor once, unchanged.",
        "Read ctx.saved_tensors once in the backward, write to none of them, and run the backward once.",
        "unpack is being triggered for a tensor that was already unpacked once",
        "tensor cached during selective activation checkpoint has been mutated",
        "trying to backward an extra time",
        mode="checkpoint",
    ),
    refusal(
        "A reentrant checkpoint refused the call.",
        "It works only with .backward(), and only on outputs that need a gradient.",
        "Pass use_reentrant=False to checkpoint.",
        r"checkpoint is incompatible with \.grad\(\)",
        r"checkpointing is not compatible with \.grad\(\)",
        "none of output has requires_grad=true",
    ),
    refusal(
        "DistributedDataParallel did not get exactly one gradient for each parameter.",
        "A parameter took no part in the loss, or took part in two backward passes.",
        "Look for a backward that returns None for a parameter, and for a reentrant checkpoint around shared "
        "ones. If some are unused on purpose, pass find_unused_parameters=True.",
        "expected to have finished reduction in the prior iteration",
        "expected to mark a variable ready only once",
    ),
)  # fmt: skip

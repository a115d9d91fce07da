"""The calls that gradcheck and autograd refuse before any gradient is judged."""

from __future__ import annotations

from gradcheck_cli.explain.signatures.signature import refusal

_GRADCHECK = "gradcheck refused the call."
_AUTOGRAD = "Autograd refused the call."

SIGNATURES = (
    refusal(
        _GRADCHECK, "No input requires a gradient, so there is nothing to check.",
        "Set requires_grad=True on the inputs to check, and pass them to gradcheck as tensors.",
        "gradcheck expects at least one input tensor to require gradient",
        "no tensors requiring grad found in input",
    ),
    refusal(
        _GRADCHECK, "An expanded input shares one value among many elements, so none can be shifted alone.",
        "Call .contiguous() on that input, or expand it inside the checked function.",
        r"input has a dimension with stride 0",
    ),
    refusal(
        _GRADCHECK, "It cannot take differences of a sparse or MKLDNN output.",
        "Call .to_dense() on the output inside the checked function.",
        "output is not supported at gradcheck yet",
    ),
    refusal(
        _GRADCHECK, "It does not take an input of this layout with these options.",
        "Pass dense inputs and convert them inside the checked function. For sparse ones, masked=True also "
        "works, or check_sparse_nnz=True on old releases.",
        "gradcheck expects all tensor inputs are dense",
        "mkldnn inputs are not support",
        r"_iter_tensor for \S{1,30} input",
    ),
    refusal(
        _GRADCHECK, "Its options contradict each other.",
        "Turn on the direction that the message names, or turn off the test that needs it.",
        "expected at least one of check_(?:forward_ad|fwd_over_rev)",
        r"setting check_\w{1,30}=true requires check_",
    ),
    refusal(
        _GRADCHECK, "The output's shape or dtype changed when an input moved by eps.",
        "Keep the inputs further than eps from the values at which the op selects other elements.",
        "to return outputs with the same (?:shape|dtype) when inputs are perturbed",
    ),
    refusal(
        "gradcheck's helper refused the call.", "That helper is deprecated, and takes only real outputs.",
        "Call gradcheck itself, or torch.autograd.functional.jacobian.",
        "_jacobian no longer supports",
    ),
    refusal(
        _AUTOGRAD, "grad_output is missing, or does not fit the output.",
        "Pass a grad_output for each output, of its shape and dtype, such as torch.randn_like(output).",
        "grad can be implicitly created only for",
        r"mismatch in (?:shape|dtype): grad_output\[",
        "we interpret the first dimension of each grad_output",
        "gradients can be either tensors or none, but got",
        r"got \d{1,4} tensors and \d{1,4} gradients",
        "of gradients tuple is (?:none, but|not a tensor)",
    ),
    refusal(
        _AUTOGRAD, "A gradient was asked for a tensor that cannot have one.",
        "Set requires_grad=True on a floating-point leaf, and name it among the inputs.",
        "one of the differentiated tensors does not require grad",
        "of the input tensors does not require grad",
        "only tensors of floating point (?:and complex )?dtype can require gradients",
        "you can only change requires_grad flags of leaf variables",
        "can't retain_grad on tensor that has requires_grad=false",
        "cannot register a hook on a (?:tensor|variable) that doesn't require gradient",
        r"argument to \.?(?:backward|grad)\(\) cannot be empty",
        "grad requires non-empty inputs",
        "all inputs have to be tensors or gradientedges",
        "expected allow_unused to be true or not passed",
    ),
    refusal(
        _AUTOGRAD, "This call cannot be recorded on a tensor that requires a gradient.",
        "Use an op that returns a new tensor, or move the call into the forward of an autograd.Function.",
        "arguments don't support automatic differentiation",
        r"can't call (?:numpy|apply_|map2?_)\(\) on (?:tensor|variable) that requires grad",
        "cannot resize variables that require grad",
        "can't detach views in-place",
    ),
    refusal(
        _AUTOGRAD, "A tensor made in inference mode was used in a graph.",
        "Clone it outside torch.inference_mode, or make it under torch.no_grad.",
        "inference tensors cannot be saved for backward",
        "inplace update to inference tensor outside inferencemode",
    ),
    refusal(
        _AUTOGRAD, "A backward was started inside a torch.func transform.",
        "Use torch.func.grad or torch.func.vjp there.",
        r"backward\(\) called inside (?:a functorch transform|torch\.vmap)",
        r"grad_outputs\) called inside torch\.vmap",
        r"you are attempting to call tensor\.requires_grad_\(\)",
    ),
    refusal(
        _AUTOGRAD, "Its threads do not survive a fork.",
        "Start the processes with the spawn method.",
        "unable to handle autograd's threading in combination with fork",
    ),
    refusal(
        _AUTOGRAD, "A dual tensor was made against forward mode's rules.",
        "Give each primal one floating-point tangent of its own shape, inside a single dual_level.",
        "nested forward mode ad is not supported",
        "trying to create a dual tensor for forward ad but no level exists",
        "making a dual tensor based on a tensor that already has a forward gradient",
        "setting a forward grad that itself has a forward gradient",
        "expected (?:both tensor and its forward grad|primal|tangent) to be floating point or complex",
    ),
    refusal(
        "A hook or an assignment gave autograd an invalid value.",
        "What replaces a gradient or a saved tensor must be a tensor like it.",
        "Return or assign a tensor of the same shape, dtype and device. Leave the argument unchanged.",
        r"hook '\S{1,120}' has (?:changed the (?:type|size) of value|returned an incorrect number)",
        "expected (?:variable|tuple), but hook returned",
        "can't replace (?:a none|an empty) gradient with",
        "backward hook returned an invalid number of grad_",
        "attempting to assign a gradient (?:of size|with d|located on|to a tensor)",
        "assigned grad has data (?:of a different|located on)",
        "output of saved tensor unpack_hook expected to be a tensor",
        "a saved tensor pack hook is modifying its input in place",
        "post accumulate grad hooks should return none",
    ),
)  # fmt: skip

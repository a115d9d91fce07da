"""What to write in an op, by the mode and the way that broke it."""

from __future__ import annotations

from gradcheck_cli.results.conditions import Conditions

_JVP = (
    "Make the jvp return the Jacobian times the tangents, with a term for every input. Save what it needs "
    "with ctx.save_for_forward, and treat a tangent of None as zeros."
)
_NO_TANGENT = (
    "No tangent reaches the output. Write a jvp: register_autograd gives a custom_op none, so call it from "
    "an autograd.Function that has one. If there is a jvp, look for a missing term, detach or .data."
)
_VMAP_RULE = (
    "Fix the vmap rule (the vmap staticmethod, or register_vmap). Move each input's batch from where "
    "in_dims says, expand those whose in_dims is None, keep reductions off the batch, and return the right "
    "out_dims."
)
_BATCHED_DERIVATIVE = (
    "The {} gets batched tensors here. Build it from torch operators, or from ops that have a vmap rule, "
    "and write no batched value into a tensor that is not batched."
)
_FAKE = (
    "Make the fake kernel (register_fake) return the real kernel's shapes, dtypes and strides for every "
    "input. torch.empty_like keeps its argument's strides, and new_empty is contiguous."
)
_SCHEMA = (
    "List in mutates_args every argument that the kernel writes to, and return no argument or view of one: "
    "clone it."
)
_DYNAMO = (
    "Dynamo runs the op's Python only once. Keep what the backward needs in ctx.save_for_backward and not in "
    "Python state, and check what torch.compiler.is_compiling() guards. Or wrap the op in a custom_op."
)
_AOT = (
    "AOTAutograd traces the backward on fake tensors. Make each raw kernel of the backward a custom_op too, "
    "keep Python state and .item() out of the backward, declare mutates_args, and check the fake kernel."
)
_INDUCTOR = (
    "If the op is a custom_op, check its fake kernel's strides and its mutates_args: Inductor plans memory "
    "from them, and may pass other strides than eager mode does. Otherwise report it to PyTorch."
)
_AGAIN = " It shows at a second shape only, so look for a size that is fixed or remembered from the first."
_ANEW = " It shows on other values only, so look for a Python value that was fixed when the op was traced."
AUTOCAST_REMEDY = (
    "Decorate the forward with @torch.amp.custom_fwd(device_type=...) and the backward with "
    "@torch.amp.custom_bwd(device_type=...), so that both run under the same autocast. If the op needs "
    "float32, give custom_fwd cast_inputs=torch.float32, or use torch.library.register_autocast."
)
_HOOKS = (
    "The backward gets copies of what was saved. Rely on no saved tensor's identity, address or attributes, "
    "and write to none after saving it."
)
_RECOMPUTED = (
    "A checkpoint runs the forward again{}. Keep all that the backward needs in ctx.save_for_backward, read "
    "ctx.saved_tensors once, change no state in the forward, and use only torch's default generator."
)
_STREAM = (
    "Give every launch, memset, copy and library handle torch's current stream: "
    "at::cuda::getCurrentCUDAStream() in C++, torch.cuda.current_stream() in Python. If the op has a stream "
    "of its own, make the two wait for each other, before and after."
)


def remedy_for(mode: str, known: Conditions) -> str:
    """Returns the advice for a finding in this mode, with these conditions."""
    way = known["way"]
    if mode == "forward":
        return _NO_TANGENT if known.get("all_zero") else _JVP
    if mode == "vmap":
        batched = {"cotangents": "backward", "per-sample": "backward", "tangents": "jvp"}.get(way)
        return _BATCHED_DERIVATIVE.format(batched) if batched else _VMAP_RULE
    if test := known.get("opcheck"):
        return _SCHEMA if test == "test_schema" else _FAKE
    if mode == "compile":
        stage, _, later_call = way.partition(" ")
        remedy = {"Dynamo": _DYNAMO, "AOTAutograd": _AOT}.get(stage, _INDUCTOR)
        return remedy + {"again": _AGAIN, "anew": _ANEW}.get(later_call, "")
    if mode == "checkpoint":
        how = ", first with gradients off" if way == "reentrant" else ""
        return _HOOKS if way == "hooks" else _RECOMPUTED.format(how)
    return AUTOCAST_REMEDY if mode == "autocast" else _STREAM

"""A sine that runs on the default stream, and must wait for the caller's stream before and after."""

import torch


def _on_default_stream(compute, *, waits_before=True, waits_after=True):
    current, default = torch.cuda.current_stream(), torch.cuda.default_stream()
    if waits_before:
        default.wait_stream(current)
    with torch.cuda.stream(default):
        result = compute()
    if waits_after:
        current.wait_stream(default)
    result.record_stream(current)
    return result


class OnOtherStream(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, fault):
        ctx.save_for_backward(x)
        ctx.waits = fault != "backward"
        return _on_default_stream(x.sin, waits_before=fault != "before", waits_after=fault != "after")

    @staticmethod
    def backward(ctx, cotangent):
        (x,) = ctx.saved_tensors
        waits = {"waits_before": ctx.waits, "waits_after": ctx.waits}
        return _on_default_stream(lambda: cotangent * x.cos(), **waits), None

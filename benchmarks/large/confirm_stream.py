"""Shows, with nothing of ours, whether torchvision's deform_conv2d keeps to the current stream."""

import torch
from torchvision.ops import deform_conv2d

x, offset, weight = (torch.randn(s, device="cuda") for s in ((1, 2, 8, 8), (1, 8, 7, 7), (2, 2, 2, 2)))
for name, op in (
    ("conv2d", lambda x: torch.conv2d(x, weight)),
    ("deform_conv2d", lambda x: deform_conv2d(x, offset, weight)),
):
    expected = op(x)
    with torch.cuda.stream(torch.cuda.Stream()):
        late, busy = torch.zeros_like(x), torch.zeros(8192, 8192, device="cuda")
        op(late), busy @ busy  # loads the kernels
        torch.cuda.synchronize()
        for _ in range(10):
            busy @ busy
        got = op(late.copy_(x))
    torch.cuda.synchronize()
    print(f"{name}: off by {(got - expected).abs().max() / expected.abs().max():.0%} of its largest entry")

"""An ordinary gradient test, which fails although the gradient is right."""

import torch
from erf import Erf

x = torch.randn(3, 4, requires_grad=True)
assert torch.autograd.gradcheck(Erf.apply, (x,))

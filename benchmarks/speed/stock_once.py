"""Makes one stock check of the op that is named, as a user's script would: stock_once.py SPEC NAME"""

import sys
from pathlib import Path

import torch

from gradcheck_cli.ops.load import open_source
from gradcheck_cli.spec import Overrides, load_specs

(plan,) = (plan for plan in load_specs([Path(sys.argv[1])], Overrides()) if plan.name == sys.argv[2])
flat = open_source(plan.source)(plan.dtypes[0], "cpu", plan.swept_choices()[0], plan.seed)
torch.autograd.gradcheck(flat.call, flat.tensors, raise_exception=False)

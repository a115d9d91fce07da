"""Scores the modes beside gradcheck and opcheck, and exits with 1 if gradcheck-doctor gets any op wrong.

A defect is missed unless it is called one. gradcheck gets its forward-mode and batched checks, and opcheck
gets each registered operator that the op's forward calls. Where an op only refuses a check, that is no
conviction.
"""

import argparse
import json
import re
import subprocess
import sys
import warnings
from pathlib import Path

import torch
from torch.autograd.gradcheck import GradcheckError
from torch.overrides import TorchFunctionMode

sys.path.append(str(Path(__file__).parents[1] / "accuracy"))
from stock import in_fresh_process, trials
from suites import print_table, share

from gradcheck_cli.spec import Overrides, load_specs

DEFECTS = ("wrong-", "memory")
REFUSAL = re.compile(r"NotImplementedError|not implemented|not support|setup_context|no fake impl", re.I)
STOCK_OPTIONS = (
    {},
    {"check_batched_grad": True},
    {"check_forward_ad": True},
    {"check_forward_ad": True, "check_batched_forward_grad": True},
)


def convicts(check):
    try:
        check()
    except Exception as error:
        refused = REFUSAL.search(f"{type(error).__name__}: {error}")
        return not refused and (isinstance(error, GradcheckError) or "storage" not in str(error))
    return False


def gradcheck_convicts(plan):
    warnings.simplefilter("ignore")
    _, case, _ = next(trials(plan))
    return any(
        convicts(lambda options=options: torch.autograd.gradcheck(case.call, case.tensors, **options))
        for options in STOCK_OPTIONS
    )


class RegisteredCalls(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if isinstance(func, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
            self.calls.setdefault(func, (args, kwargs))
        return func(*args, **kwargs or {})


def opcheck_convicts(plan):
    warnings.simplefilter("ignore")
    _, case, _ = next(trials(plan))
    with RegisteredCalls() as seen:
        case.call(*case.tensors)
    return any(
        convicts(lambda op=op, call=call: torch.library.opcheck(op, *call)) for op, call in seen.calls.items()
    )


def doctor_results(spec, jobs):
    command = [sys.executable, "-m", "gradcheck_cli", "run", spec, "--jobs", str(jobs), "--json", "-"]
    return subprocess.run(command, stdout=subprocess.PIPE).stdout or sys.exit(
        "gradcheck-doctor gave no report"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("spec", nargs="?", type=Path, default=Path(__file__).with_name("suite") / "spec.yaml")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--json", type=Path, metavar="FILE", help="save the whole report")
    parser.add_argument("--no-baselines", action="store_true")
    options = parser.parse_args()

    plans = {plan.name: plan for plan in load_specs([options.spec], Overrides())}
    broken = {name: plan.expect.startswith(DEFECTS) for name, plan in plans.items()}
    report = doctor_results(options.spec, options.jobs)
    if options.json:
        options.json.write_bytes(report)
    results = {op["name"]: op for op in json.loads(report)["ops"]}
    methods = {"gradcheck-doctor": {name: bool(op["defect"]) for name, op in results.items()}}
    if not options.no_baselines:
        for title, method in (("gradcheck", gradcheck_convicts), ("opcheck", opcheck_convicts)):
            methods[title] = {name: in_fresh_process(method, plan, True) for name, plan in plans.items()}
        methods["either"] = {name: methods["gradcheck"][name] or methods["opcheck"][name] for name in plans}
    rows = [
        (
            title,
            share(not convicted[name] for name in plans if broken[name]),
            share(convicted[name] for name in plans if not broken[name]),
        )
        for title, convicted in methods.items()
    ]
    print_table(("Method", "Defects missed", "Correct ops blamed"), rows)
    mistakes = [
        op
        for name, op in results.items()
        if plans[name].expect not in (op["verdict"], f"{op['verdict']}/{op['cause']}")
    ]
    for op in mistakes:
        said = [finding["summary"] for finding in op["findings"][:1]]
        print(
            f"- {op['name']}: expected {plans[op['name']].expect}, got {op['verdict']}/{op['cause']}.", *said
        )
    return 1 if mistakes else 0


if __name__ == "__main__":
    sys.exit(main())

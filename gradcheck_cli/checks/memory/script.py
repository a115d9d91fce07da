"""The stand-alone script for a memory error."""

from __future__ import annotations

from gradcheck_cli.checks.script import Experiment, own_test
from gradcheck_cli.plans.plan import OpPlan
from gradcheck_cli.results.model import Finding, OpResult

_DIES = "A fatal signal is the finding itself: Python then prints the stack, and the script dies of it."
_ASAN = (
    "For the line at fault, build the op with -fsanitize=address -g and run:\n"
    "  LD_PRELOAD=$(cc -print-file-name=libasan.so) ASAN_OPTIONS=detect_leaks=0:handle_segv=2 "
    "python {script}"
)
_SANITIZER = "  PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool {tool} python {{script}}"


def memory_experiment(plan: OpPlan, op: OpResult, finding: Finding) -> Experiment | None:
    if finding.verdict != "memory" or "periods" in finding.conditions:  # a large size has its own script
        return None
    on_gpu = (op.device or "").startswith("cuda")
    if finding.cause == "uninitialized":
        more = "run:\n" + _SANITIZER.format(tool="initcheck") if on_gpu else "run it under valgrind."
        return Experiment(
            "return reads_unwritten(case(SEED))",
            "It fills what torch.empty and its kin return with zeros and then with poison, and compares the "
            f"results. For memory that torch does not allocate, {more}",
        )
    if on_gpu:
        return Experiment(
            "left_to_the_sanitizer(case(SEED))",
            "torch alone cannot see a stray access on a GPU, unless it is so far out that CUDA raises. "
            "The script only makes the calls, and exits with 3 if they all return. To see the access, run:\n"
            + _SANITIZER.format(tool="memcheck"),
        )
    if finding.cause == "out-of-bounds":
        return Experiment(
            f"return strays(case(SEED), alignment={finding.conditions.get('alignment', 1)})",
            f"It puts each tensor against unmapped pages, so that a stray access faults. {_DIES} Memory that "
            "torch does not allocate has no such guard.",
        )
    return Experiment(
        f"crashes(case(SEED))\n{own_test(plan, op, finding)}",
        f"It calls the op in the ways that autograd may, and then runs torch's own check. {_DIES}\n{_ASAN}",
    )

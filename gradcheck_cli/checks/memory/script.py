"""The stand-alone script for a memory error."""

from __future__ import annotations

from typing import Any

from gradcheck_cli.checks.script import (
    NOT_IN_OWN_TEST,
    RUN,
    Code,
    Experiment,
    ScriptTask,
    comparing,
    fill,
    then_own_test,
)
from gradcheck_cli.rounding.formats import format_of
from gradcheck_cli.rounding.tolerances import breach_limit

_DIES = "A fatal signal is the finding itself: Python then prints the stack, and the script dies of it."
_ASAN = (
    "For the line at fault, build the op with -fsanitize=address -g and run:\n"
    "  LD_PRELOAD=$(cc -print-file-name=libasan.so) ASAN_OPTIONS=detect_leaks=0:handle_segv=2 "
    "python {script}"
)
_SANITIZER = "  PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool {tool} python {{script}}"

# A dispatch mode. _GUARDING or _POISONING ends its method.
_INTERCEPTING = """
from torch.utils._python_dispatch import TorchDispatchMode

class Intercepting(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace != "aten":  # a registered operator, which allocates too
            with self:
                return func.redispatch(torch.DispatchKeySet(torch.DispatchKey.$backend), *args, **kwargs or {})
"""  # noqa: E501
_GUARDING = '''\
        if resizes := func.name().startswith("aten::resize"):  # a guarded storage cannot grow
            args[0].set_(args[0].clone())
        result = func(*args, **kwargs or {})
        is_new = resizes or not (func.is_view or func._schema.is_mutable)
        if is_new and torch.is_tensor(result) and result.layout == torch.strided:
            guard(result)
        return result

@torch.no_grad()
def guard(x):
    """Moves a tensor's storage against pages that may not be touched."""
    if size := x.untyped_storage().nbytes():
        margin, end = 2**26, 2**26 + size + -size % mmap.PAGESIZE
        memory = torch.frombuffer(mmap.mmap(-1, end + margin, mmap.MAP_PRIVATE), dtype=torch.uint8)
        for pages in (memory[:margin], memory[end:]):
            ctypes.CDLL(None).mprotect(ctypes.c_void_p(pages.data_ptr()), margin, 0)
        start = $start
        storage = memory.untyped_storage()[start : start + size].copy_(x.untyped_storage())
        x.set_(storage, x.storage_offset(), x.shape, x.stride())

def op(inputs, op=op):
    for x in inputs.values():
        guard(x)
    return op(inputs)

faulthandler.enable()
'''
# An aligned tensor ends a few bytes before its guard.
_ALIGNED = """(end - size) // $alignment * $alignment
        gaps.append((memory[start + size : end].fill_(poison), poison))"""
_GAPS_KEPT = """
if any((gap != poison).any() for gap, poison in gaps):
    sys.exit("Reproduced: the op writes to the bytes behind a tensor.")
"""
_POISONING = """\
        written = args[0].untyped_storage().nbytes() if func.name().startswith("aten::resize") else 0
        result = func(*args, **kwargs or {})
        if func.name().startswith(("aten::empty", "aten::new_empty", "aten::resize")) and result.layout == torch.strided:
            result.untyped_storage()[written:].fill_(poison)
        return result
"""  # noqa: E501
# Each of these bytes gives such numbers in every floating dtype.
_WITH_EACH_POISON = """
for words, poison in {"zeros": 0, "nan": 0xFF, "positive numbers": 0x41, "negative numbers": 0xC1}.items():
    torch.manual_seed(0)
    with Intercepting():
        results = $call
    clean = clean if poison else results
    compare(f"when $memory holds {words}", results, clean)
"""
_ALSO_ARRAYS_AND_CONSTANTS = """
def poisoned(array):
    ctypes.memset(array.ctypes.data, poison, 0 if array.dtype.hasobject else array.nbytes)
    return array

numpy.empty = lambda *args, make=numpy.empty, **kwargs: poisoned(make(*args, **kwargs))
numpy.empty_like = lambda *args, make=numpy.empty_like, **kwargs: poisoned(make(*args, **kwargs))

def op(inputs, op=op):  # indices and other outputs with no gradient must be written too
    return [y if y.requires_grad else y.double().requires_grad_() for y in op(inputs)]
"""
_EVERY_WAY = """
def attempt(inputs, change=torch.clone):
    try:
        run(op, inputs, change)
    except Exception as error:
        if "CUDA" in str(error):
            raise
        print(f"The op refuses one of the calls: {error!r}")

run(op, inputs)
for change in (stride_zero, transposed, sliced, torch.zeros_like):
    attempt(inputs, change)
for name, x in inputs.items():
    attempt(inputs | {name: x.detach()})
    for layout in (transposed, sliced):
        attempt(inputs | {name: layout(x.detach()).requires_grad_(x.requires_grad)})
"""
_LEFT_TO_THE_SANITIZER = """
torch.cuda.synchronize()
print("Every call returned, which proves nothing: only compute-sanitizer's own report counts.")
sys.exit(3)
"""
_LAYOUTS = {
    "stride-0": ", lambda grad_output: grad_output.flatten()[0].clone().expand_as(grad_output)",
    "strided": ", lambda u: torch.stack([u.transpose(0, -1)] * 2, -1)[..., 0].transpose(0, -1)",
    "zero": ", torch.zeros_like",
}


def _call(scenario: dict[str, Any]) -> Code:
    """Returns source for the forward and backward in which the memory check saw the error."""
    op, inputs = "op", "inputs"
    if scenario["only_output"] is not None:
        op = f"lambda inputs: [op(inputs)[{scenario['only_output']}]]"
    if frozen := [name for _, name in scenario["frozen"]]:
        inputs = fill("inputs | {name: inputs[name].detach() for name in $frozen}", frozen=frozen)
    return Code(f"run({op}, {inputs}{_LAYOUTS.get(scenario['cotangents'], '')})")


def _with_each_poison(task: ScriptTask, call: Code, memory: str) -> str:
    tolerance = breach_limit(format_of(task.finding.dtype or ""), task.plan.max_error)
    return comparing(tolerance) + fill(_WITH_EACH_POISON, call=call, memory=Code(memory))


def _guarded(task: ScriptTask, setup: dict[str, Any]) -> str:
    """Returns source that makes the call on the CPU, with each tensor against a guard."""
    call, start = _call(setup["scenario"]), Code("margin" if setup["side"] == "start" else "end - size")
    calls = f"{RUN}\nwith Intercepting():\n    {call}\n"
    if setup["side"] == "end" and setup["alignment"] > 1:
        start = fill(_ALIGNED, alignment=setup["alignment"])
        calls = f"gaps = []\n{_with_each_poison(task, call, 'the memory behind a tensor')}{_GAPS_KEPT}"
    return fill(_INTERCEPTING + _GUARDING, backend=Code("CPU"), start=start) + calls


def memory_experiment(task: ScriptTask) -> list[Experiment]:
    finding, setup = task.finding, task.finding.conditions.get("setup")  # none if another check saw it
    if finding.verdict != "memory" or "periods" in finding.conditions or "way" in finding.conditions:
        return []  # a large size and a mode have scripts of their own
    if setup and finding.cause == "uninitialized":
        more = "run:\n" + _SANITIZER.format(tool="initcheck") if task.on_gpu else "run it under valgrind."
        explanation = (
            "It fills what torch.empty and its kin return with zeros and then with poison, and compares the "
            f"results. For memory that torch does not allocate, {more}"
        )
        code = fill(_INTERCEPTING + _POISONING, backend=Code("CUDA" if task.on_gpu else "CPU"))
        calls = _with_each_poison(task, _call(setup["scenario"]), "unwritten memory")
        return [Experiment(code + also + calls, explanation) for also in ("", _ALSO_ARRAYS_AND_CONSTANTS)]
    if setup and finding.cause == "out-of-bounds" and not task.on_gpu:
        explanation = f"It puts each tensor against unmapped pages, so that a stray access faults. {_DIES}"
        return [Experiment(_guarded(task, setup), explanation)]
    calls = f"{RUN}\nfaulthandler.enable()\n" + (f"{_call(setup['scenario'])}\n" if setup else _EVERY_WAY)
    if task.on_gpu:
        explanation = (
            "torch alone cannot see a stray access on a GPU, unless it is so far out that CUDA raises. "
            "The script only makes the calls, and exits with 3 if they all return. To see the access, run:\n"
        )
        return [Experiment(calls + _LEFT_TO_THE_SANITIZER, explanation + _SANITIZER.format(tool="memcheck"))]
    explanation = f"It calls the op as autograd may. {_DIES}\n{_ASAN}"
    if setup:
        return [Experiment(calls, explanation), Experiment(_guarded(task, setup), explanation)]
    return [
        Experiment(calls, explanation),
        Experiment(calls + then_own_test(task), explanation, NOT_IN_OWN_TEST),
    ]

"""The stand-alone script for a mode that disagrees with eager mode."""

from __future__ import annotations

from gradcheck_cli.checks.script import BY_POSITION, Code, Experiment, ScriptTask, comparing, fill
from gradcheck_cli.rounding.formats import format_of
from gradcheck_cli.rounding.tolerances import breach_limit

_EXPLANATION = "It calls the op in that mode, and compares it with eager mode."
_HOOKS = """
def in_mode(inputs):
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved.detach().clone(), lambda saved: saved):
        return op(inputs)
"""
_CHECKPOINT = """
from torch.utils.checkpoint import checkpoint

def in_mode(inputs):
    return checkpoint(lambda *xs: tuple(op(dict(zip(inputs, xs)))), *inputs.values(), use_reentrant=$reentrant)
"""  # noqa: E501
_AUTOCAST = """
def in_mode(inputs):
    with torch.autocast($device, torch.$dtype):
        return op($inputs)
"""
_COMPILE = "\nin_mode = torch.compile(op, backend=$backend$options)\n"
_BACKENDS = {"Dynamo": "eager", "AOTAutograd": "aot_eager", "Inductor": "inductor"}
# The key of Inductor's cache leaves out a custom op's fake kernel and backward, so it would outlive a fix.
_INDUCTOR = ', options={"fx_graph_cache": False, "fallback_random": True}'
_THEN_OTHER_VALUES = """
run(op, inputs), run(in_mode, inputs)
inputs = {name: (0.7 * x.detach()).requires_grad_() if x.requires_grad else x for name, x in inputs.items()}
"""
_THEN_LONGER = """
run(in_mode, inputs)
length = len(next(iter(inputs.values())))
for name, x in inputs.items():
    if x.shape[:1] == (length,):
        inputs[name] = torch.cat([x, x.flip(0)]).detach().requires_grad_(x.requires_grad)
"""
_VMAP = """
dims = {name: $dim if $batched else None for name, x in inputs.items()}
for name in [name for name in inputs if dims[name] is not None]:
    inputs[name] = torch.stack([inputs[name].detach() * k for k in (1, 0.9, 0.8)], $dim).requires_grad_()
in_mode = torch.vmap(op, (dims,))

def op(inputs, op=op):
    rows = [op({n: x if dims[n] is None else x.select($dim, i).contiguous() for n, x in inputs.items()}) for i in range(3)]
    return [torch.stack(column) for column in zip(*rows)]
"""  # noqa: E501
_COMPARED = """
torch.manual_seed(0)
expected = run(op, inputs)
torch.manual_seed(0)
compare($when, run(in_mode, inputs), $expected)
"""
_GRADCHECK = """
from torch.autograd.gradcheck import GradcheckError

try:
    torch.autograd.gradcheck(by_position, tuple(inputs.values()), check_undefined_grad=False, $option=True)
except GradcheckError as error:
    sys.exit(f"Reproduced: {error}")
"""
_OWN_WAY = """
from gradcheck_cli.checks.modes.script_parts import $ways, compare_with_eager, subject_of

subject = subject_of(op, inputs, $seed, order=$order, in_place=$in_place, draws=$draws)$off_ties
compare_with_eager($ways(subject, **$options), $circumstance$where)
"""


def _under_autocast(task: ScriptTask, way: str, dtype: str) -> str:
    narrowed = f"inputs | {{name: inputs[name].to(torch.{dtype}) for name in list(inputs)[:1]}}"
    given = Code("inputs" if way == "autocast" else narrowed)
    return fill(_AUTOCAST, device="cuda" if task.on_gpu else "cpu", dtype=Code(dtype), inputs=given)


def _plain_ways(task: ScriptTask, way: str) -> list[tuple[str, str, str]]:
    """Returns ways to define `in_mode` with plain calls, each with its words and its narrowest dtype."""
    finding = task.finding
    own, stage = finding.dtype or "", way.split()[0]
    if way == "hooks":
        return [(_HOOKS, "under saved-tensor hooks", own)]
    if finding.mode == "checkpoint":
        return [(fill(_CHECKPOINT, reentrant=way == "reentrant"), "under checkpointing", own)]
    if finding.mode == "autocast":
        usual = ["bfloat16", "float16"] if task.on_gpu else ["bfloat16"]
        dtypes = [own] if format_of(own).is_narrow else usual
        return [(_under_autocast(task, way, dtype), "under autocast", dtype) for dtype in dtypes]
    if stage in _BACKENDS:
        options = Code(_INDUCTOR if stage == "Inductor" else "")
        first_call = {f"{stage} anew": _THEN_OTHER_VALUES, f"{stage} again": _THEN_LONGER}.get(way, "")
        code = fill(_COMPILE, backend=_BACKENDS[stage], options=options) + first_call
        return [(code, "under torch.compile", own)]
    if way == "inputs":
        every, first = Code("x.requires_grad"), Code("name == next(iter(inputs))")
        batches = (0, every), (-1, every), (0, first)
        return [(fill(_VMAP, dim=dim, batched=batched), "under vmap", own) for dim, batched in batches]
    return []


def _plain_experiments(task: ScriptTask) -> list[str]:
    finding, known = task.finding, task.finding.conditions
    option = {"dual": "check_forward_ad", "cotangents": "check_batched_grad"}.get(known["way"])
    if option and finding.dtype == "float64" and {trial.outcome for trial in task.trials} == {"pass"}:
        return [BY_POSITION + fill(_GRADCHECK, option=Code(option))]
    blamed = f"gradient of {finding.input}" if finding.input else f"output {known.get('position')}"
    expected = fill("{$name: expected[$name]}", name=blamed) if known.get("bound") else Code("expected")
    return [
        comparing(breach_limit(format_of(dtype), task.plan.max_error), known.get("bound", 0.0))
        + definition
        + fill(_COMPARED, when=words, expected=expected)
        for definition, words, dtype in _plain_ways(task, known["way"])
    ]


def mode_experiment(task: ScriptTask) -> list[Experiment]:
    finding, known = task.finding, task.finding.conditions
    if not finding.mode or "way" not in known:
        return []
    second = finding.check == "gradgradcheck"
    own_way = fill(
        _OWN_WAY,
        ways=Code(f"{finding.mode}_ways"),
        seed=finding.seed,
        order=2 if second else 1,
        in_place=known["in_place"],
        draws=known["pinned"],
        off_ties=Code(".off_ties()" if known.get("off_ties") else ""),
        options=known["options"],
        circumstance=known["circumstance"],
        where=Code(
            f", {known['position']}, {known['entry']}, {known['bound']:.3g}" if "position" in known else ""
        ),
    )
    # At a tie or a kink, a plain comparison would go on failing once the op is mended.
    is_plain = not (second or known.get("off_ties")) and (task.outputs.obeys_seed or not known["pinned"])
    is_plain &= "position" not in known or bool(known["bound"])  # no bound: a shape or dtype differs
    plain = [Experiment(code, _EXPLANATION, ["pinned"]) for code in _plain_experiments(task) if is_plain]
    return [*plain, Experiment(own_way, _EXPLANATION, ["pinned", "shielded"])]

"""The stand-alone script for a mode that disagrees with eager mode."""

from __future__ import annotations

from gradcheck_cli.checks.script import BY_POSITION, RUN, Code, Experiment, ScriptTask, comparing, fill
from gradcheck_cli.rounding.formats import format_of
from gradcheck_cli.rounding.tolerances import NEARLY_ALL, allowed_error, breach_limit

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
dims = dict(zip(inputs, $dims))
for name, x in inputs.items():
    if dims[name] is not None:
        samples = [k * x.detach() if x.requires_grad else x for k in (1, 0.9, 0.8)]
        inputs[name] = torch.stack(samples, dims[name]).requires_grad_(x.requires_grad)
in_mode = torch.vmap(op, (dims,))

def op(inputs, op=op):
    def sample(i):
        return {name: x if dims[name] is None else x.select(dims[name], i).contiguous() for name, x in inputs.items()}
    return [torch.stack(column) for column in zip(*(op(sample(i)) for i in range(3)))]
"""  # noqa: E501
_COMPARED = """
torch.manual_seed(0)
expected = run(op, inputs)
torch.manual_seed(0)
compare($when, run(in_mode, inputs), {$name: expected[$name]})
"""
_GRADCHECK = """
from torch.autograd.gradcheck import GradcheckError

try:
    torch.autograd.gradcheck(by_position, tuple(inputs.values()), check_undefined_grad=False, $option=True)
except GradcheckError as error:
    sys.exit(f"Reproduced: {error}")
"""
_OWN_WAY = """
from gradcheck_cli.checks.modes.script_parts import compare_with_eager
from gradcheck_cli.checks.modes.ways.base import Subject
from gradcheck_cli.checks.modes.ways.$module import $ways

def call(*tensors):
    return op(dict(zip(inputs, tensors)))

subject = Subject(lambda wrap: wrap(call), [*inputs.values()], [*inputs], $seed, $order, $in_place, $pins)$off_ties
compare_with_eager($ways(subject, **$options), $circumstance$where)
"""  # noqa: E501
_PINS = "Pins(lambda: call(*(x.clone() for x in inputs.values())), $seed).held"


def _in_mode(task: ScriptTask) -> str | None:
    """Returns source that defines `in_mode` with plain calls, if the finding's way has any."""
    way, arguments = task.finding.conditions["way"], task.finding.conditions["arguments"]
    stage = way.split()[0]
    if task.finding.mode == "checkpoint":
        return _HOOKS if way == "hooks" else fill(_CHECKPOINT, reentrant=way == "reentrant")
    if dtype := arguments.get("dtype"):
        narrowed = f"inputs | {{name: inputs[name].to(torch.{dtype}) for name in list(inputs)[:1]}}"
        given = Code("inputs" if way == "autocast" else narrowed)
        return fill(_AUTOCAST, device="cuda" if task.on_gpu else "cpu", dtype=Code(dtype), inputs=given)
    if stage in _BACKENDS:
        first_call = {f"{stage} anew": _THEN_OTHER_VALUES, f"{stage} again": _THEN_LONGER}.get(way, "")
        options = Code(_INDUCTOR if stage == "Inductor" else "")
        return fill(_COMPILE, backend=_BACKENDS[stage], options=options) + first_call
    return fill(_VMAP, dims=arguments["dims"]) if "dims" in arguments else None


def _plain_code(task: ScriptTask) -> str | None:
    finding, known = task.finding, task.finding.conditions
    option = {"dual": "check_forward_ad", "cotangents": "check_batched_grad"}.get(known["way"])
    if option and finding.dtype == "float64" and {trial.outcome for trial in task.trials} == {"pass"}:
        return BY_POSITION + fill(_GRADCHECK, option=Code(option))
    if (in_mode := _in_mode(task)) is None:
        return None
    if "position" not in known:  # it raises
        return f"{RUN}{in_mode}\nrun(in_mode, inputs)\n"
    rounding = format_of(known["arguments"].get("dtype", finding.dtype or ""))
    # Each of the two calls may be off by what is allowed. On a GPU, one of them may use TF32.
    tolerance = 2 * allowed_error(rounding, task.plan.max_error)
    tolerance = breach_limit(rounding, task.plan.max_error) if task.on_gpu else tolerance
    name = f"gradient of {finding.input}" if finding.input else f"output {known['position']}"
    compared = fill(_COMPARED, when=f"in the mode {finding.mode}", name=name)
    if not known["bound"]:  # a shape or a dtype differs
        return None
    if rounding.is_narrow:  # in 16 bits some entries always cross a kink
        return comparing(tolerance, known["bound"], spared=1 - NEARLY_ALL) + in_mode + compared
    # At a tie, a plain comparison would go on failing once the op is mended.
    return None if known["off_ties"] else comparing(tolerance, known["bound"]) + in_mode + compared


def mode_experiment(task: ScriptTask) -> list[Experiment]:
    finding, known = task.finding, task.finding.conditions
    if not finding.mode or "way" not in known:
        return []
    second = finding.check == "gradgradcheck"
    own_way = fill(
        _OWN_WAY,
        module=Code("compiled" if finding.mode == "compile" else finding.mode),
        ways=Code(f"{finding.mode}_ways"),
        seed=finding.seed,
        order=2 if second else 1,
        in_place=known["in_place"],
        pins=fill(_PINS, seed=finding.seed) if known["pinned"] else None,
        off_ties=Code(".off_ties()" if known.get("off_ties") else ""),
        options=known["options"],
        circumstance=known["circumstance"],
        where=Code(
            f", {known['position']}, {known['entry']}, {known['bound']:.3g}" if "position" in known else ""
        ),
    )
    is_plain = not second and (task.outputs.obeys_seed or not known["pinned"])
    code = _plain_code(task) if is_plain else None
    plain = [Experiment(code, _EXPLANATION, ["pinned"])] if code else []
    return [*plain, Experiment(own_way, _EXPLANATION, ["pinned", "shielded"])]

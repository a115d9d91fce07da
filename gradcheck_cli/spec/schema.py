"""Every key of a spec with its type and meaning: the source of both validation and the JSON Schema."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetJsonSchemaHandler,
    WithJsonSchema,
)

from gradcheck_cli.plans.cases import Case
from gradcheck_cli.plans.options import MODE_GROUPS, MODES, RULE_GROUPS, RULES, read_modes, read_rules
from gradcheck_cli.plans.plan import OpPlan, Setting
from gradcheck_cli.results.quoting import show
from gradcheck_cli.spec import limits, words
from gradcheck_cli.spec.formulas import Formula, is_number


def _no_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"expected a number, not {show(value)}")
    return value


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _quantity(value: Any) -> Any:
    if is_number(value) and abs(value) < math.inf:
        return value
    if isinstance(value, str) and (formula := Formula.parse(value)):
        return formula
    raise ValueError(f"expected a finite number, a param or arithmetic such as 2*C, not {show(value)}")


def _list_or_mapping(value: Any) -> Any:
    if not isinstance(value, list | dict):
        raise ValueError(f"expected a mapping or a list, not {show(value)}")
    return value


class _OrOne:
    """Tells editors that one item may stand for a list."""

    def __get_pydantic_json_schema__(self, core: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        many = handler(core)
        return {"anyOf": [many["items"], many]}


def _dtype_spellings(dtypes: words.Vocabulary) -> WithJsonSchema:
    plain = dtypes.spellings
    return _enum([*plain, *map(str.capitalize, plain), *(f"torch.{name}" for name in plain)])


def _enum(names: Iterable[str]) -> WithJsonSchema:
    return WithJsonSchema({"enum": list(names)})


def _names(*names: str, suffix: str = "") -> WithJsonSchema:
    """Returns one of the names or a list of them. `suffix` is a pattern for what may follow a name."""
    one: dict[str, Any] = {"enum": list(names)}
    if suffix:
        one = {"anyOf": [one, {"type": "string", "pattern": f"^({'|'.join(names)}){suffix}$"}]}
    return WithJsonSchema({"anyOf": [one, {"type": "array", "items": one}]})


_NUMBER = BeforeValidator(_no_boolean)
_ONE_OR_MANY = BeforeValidator(_as_list)
RANGE_FORM = "a range is written {min: 1, max: 90}"

T = TypeVar("T")
OneOrMore = Annotated[list[T], Field(min_length=1), _ONE_OR_MANY, _OrOne()]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), _NUMBER]
Seconds = Annotated[Positive | None, WithJsonSchema({"type": ["number", "null"], "exclusiveMinimum": 0})]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False), _NUMBER]
Seed = Annotated[int, Field(ge=0, le=limits.INTEGER), _NUMBER]
Repeats = Annotated[int, Field(ge=1, le=limits.TRIALS), _NUMBER]
Budget = Annotated[int, Field(ge=1, le=limits.SEARCH_BUDGET), _NUMBER]
Bound = Annotated[int, Field(ge=-limits.INTEGER, le=limits.INTEGER), _NUMBER]
TrialDtype = Annotated[str, BeforeValidator(words.TRIAL_DTYPE), _dtype_spellings(words.TRIAL_DTYPE)]
TensorDtype = Annotated[str, BeforeValidator(words.TENSOR_DTYPE), _dtype_spellings(words.TENSOR_DTYPE)]
CheckName = Annotated[Any, BeforeValidator(words.CHECK), _enum(words.CHECK.names)]
Rules = Annotated[Any, BeforeValidator(read_rules), _names(*RULE_GROUPS, *RULES, suffix=":.+")]
Modes = Annotated[Any, BeforeValidator(read_modes), _names(*MODE_GROUPS, *MODES)]
CaseName = Annotated[str, AfterValidator(lambda text: str(Case.parse(text)))]
KernelName = Annotated[str, BeforeValidator(words.KERNEL), _enum(words.KERNEL.names)]
Label = Annotated[str, BeforeValidator(words.label), _enum(words.LABELS)]
Init = Annotated[str, BeforeValidator(words.INIT), _enum(words.INIT.spellings)]
Layout = Annotated[
    str,
    BeforeValidator(words.LAYOUT),
    _enum([*words.LAYOUT.spellings, *(f"torch.{name}" for name in words.LAYOUT.names)]),
]
Device = Annotated[
    str,
    BeforeValidator(words.device),
    WithJsonSchema({"type": "string", "pattern": f"^({words.DEVICE_PATTERN})$"}),
]
Quantity = Annotated[Any, BeforeValidator(_quantity), WithJsonSchema({"type": ["number", "string"]})]
Shape = Annotated[list[Quantity], _ONE_OR_MANY, _OrOne()]
ListOrMapping = Annotated[
    Any, BeforeValidator(_list_or_mapping), WithJsonSchema({"type": ["object", "array"]})
]


def _key(description: str, default: Any = None) -> Any:
    return Field(default=default, description=description)


class Section(BaseModel):
    """A mapping with known keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)
    # What to tell somebody who guessed a key that no spelling check would correct.
    advice: ClassVar[dict[str, str]] = {}


def _advice(*rows: tuple[str, str]) -> dict[str, str]:
    return {guess: text for guesses, text in rows for guess in guesses.split()}


class Tensor(Section):
    """A tensor argument: offset + scale * (its values, or a draw)."""

    shape: Shape | None = _key("Sizes: numbers, params, or arithmetic such as 2*C.")
    values: Any = _key("The entries, as nested lists; one number fills the shape.")
    dtype: TensorDtype | None = _key("By default, each of the op's dtypes in turn.")
    init: Init | None = _key("How the entries are drawn.")
    low: Quantity | None = _key("The lower bound of uniform and randint; 0 by default.")
    high: Quantity | None = _key("Their upper bound, which is never drawn; 1 by default for uniform.")
    scale: Quantity = _key("Multiplies the entries.", 1)
    offset: Quantity = _key("Is added after scaling.", 0)
    requires_grad: bool | None = _key("By default, true for floating and complex tensors.")
    layout: Layout = _key("strided, or a sparse layout such as sparse_coo or sparse_csr.", "strided")
    density: Quantity | None = _key("The share that a sparse tensor stores: 0.5, or its nonzero values.")
    blocksize: Shape | None = _key("Rows and columns of a block in sparse_bsr and sparse_bsc; 2 by default.")

    advice = _advice(
        ("size sizes dims dim", "did you mean 'shape'?"),
        ("value data tensor fill fill_value constant", "did you mean 'values'? As in {values: [1, 2]}"),
        ("std stddev sigma mul multiplier", "did you mean 'scale'?"),
        ("mean loc shift bias add", "did you mean 'offset'?"),
        ("min max range bounds clamp lo hi positive", "bound a tensor with 'low: 0.5, high: 2'"),
        ("dist distribution kind", "did you mean 'init'?"),
        ("grad differentiable", "did you mean 'requires_grad'?"),
        ("device", "tensors are put on the op's device"),
        ("stride strides contiguous memory_format indices coalesced", "make such a tensor in a 'factory'"),
        ("sparse sparsity nnz", "a sparse tensor is written 'layout: sparse_coo, density: 0.3'"),
    )


class Range(Section):
    """Whole numbers to search, both ends included."""

    min: Bound | None = _key("The smallest.")
    max: Bound | None = _key("The largest.")

    advice = _advice(("low high from to start stop step", RANGE_FORM))


class Defaults(Section):
    """Values for each op of this file that does not give its own."""

    target: str | None = _key("The op: file.py:attr (from the spec's folder) or package.module:attr.")
    inputs: ListOrMapping | None = _key("The positional arguments, in order.")
    factory: str | None = _key("In place of inputs: called as make_inputs(dtype, device, **params).")
    kwargs: dict[str, Any] = _key("The keyword arguments.", {})
    constructor: ListOrMapping | None = _key("Arguments with which the target, a class, is built.")
    reference: str | None = _key("The same function in plain torch.")
    kernel: KernelName | None = _key("In place of target: a bundled kernel.")
    fault: str | None = _key("One of that kernel's planted faults.")
    params: dict[str, Any] = _key("Named values. A list is swept, and {min: 1, max: 90} is searched.", {})
    search_budget: Budget = _key("How many choices a search of ranges may try.", OpPlan.search_budget)
    expect: Label | None = _key("The verdict, or verdict/cause, that the op should get.")
    device: Device = _key("auto, cpu, cuda, or cuda:N.", OpPlan.device)
    dtypes: OneOrMore[TrialDtype] = _key("The dtypes to check in.", list(OpPlan.dtypes))
    checks: OneOrMore[CheckName] = _key(
        "torch's checks to run, or a comparison with the reference.", list(OpPlan.checks)
    )
    eps: OneOrMore[Positive] = _key("The step of torch's check.", [Setting.eps])
    atol: OneOrMore[NonNegative] = _key("Its absolute tolerance.", [Setting.atol])
    rtol: OneOrMore[NonNegative] = _key("Its relative tolerance.", [Setting.rtol])
    nondet_tol: OneOrMore[NonNegative] = _key(
        "How far it lets two runs of backward differ.", [Setting.nondet_tol]
    )
    masked: bool = _key("Whether it steps only the elements that a sparse input stores.", False)
    seed: Seed = _key("The first seed.", OpPlan.seed)
    repeats: Repeats = _key("How many seeds to run.", OpPlan.repeats)
    timeout: Positive = _key("Seconds that one call of the op may take.", OpPlan.timeout)
    budget: Seconds = _key("Seconds that the op's whole diagnosis may take.")
    max_error: NonNegative = _key("The relative error that a right gradient may have.", OpPlan.max_error)
    allow: Rules = _key("Rules that the op breaks on purpose. RULE:NAME is for one input.", [])
    surrogate: bool = _key("The gradient must equal the reference's, and need not be the derivative.", False)
    explore: bool = _key("Also try nearby sizes, hard values, frozen inputs and autotune configs.", False)
    case: CaseName | None = _key("Check this one explored case, such as large-index.")
    modes: Modes = _key("Other ways in which torch calls the op, to examine too.", [])

    advice = _advice(
        ("name", "each op gives its own name"),
        ("fn func function op module class callable", "did you mean 'target'?"),
        ("args arguments", "the call's arguments go in 'inputs', and a module's in 'constructor'"),
        (
            "init init_args init_kwargs ctor ctor_args constructor_args constructor_kwargs module_args "
            "module_kwargs",
            "a module's arguments are written 'constructor: {in_features: 3}' or 'constructor: [3, 4]'",
        ),
        ("import imports setup library", "write 'target: file.py:torch.ops.ns.op' to import a file first"),
        ("seeds trials runs", "write 'seed: 0' and 'repeats: 10' for the seeds 0 to 9"),
        ("epsilon step", "did you mean 'eps'?"),
        ("tol tolerance", "did you mean 'atol' or 'rtol'?"),
        ("sweep ranges search", "write 'params: {C: [1, 64], N: {min: 1, max: 90}}'"),
        ("shape shapes", "a shape belongs to one input, as in 'inputs: {x: {shape: [2, 3]}}'"),
        ("eval train training", "make the target an instance, such as net = Net().eval()"),
    )


class Op(Defaults):
    """One op to check."""

    name: str | None = _key("Names the op in reports and in --only.")


class Spec(Section):
    """A gradcheck-doctor spec."""

    defaults: Any = _key("Values for each op that does not give its own.")
    ops: Any = _key("The ops to check.")

    advice = {
        **dict.fromkeys(Op.model_fields, "it belongs in 'defaults', or in an op under 'ops'"),
        **_advice(("tests cases operators", "did you mean 'ops'?")),
    }

import contextlib
import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gradcheck_cli.spec import SpecError, limits, schema

OP = "ops:\n  - name: a\n    target: ops.py:f\n    factory: ops.py:g\n"
KERNEL = "ops:\n  - name: a\n    kernel: dcn\n"


def with_input(text, params="{N: 2}"):
    return f"ops:\n  - name: a\n    target: ops.py:f\n    params: {params}\n    inputs:\n      x: {text}\n"


def test_every_problem_is_reported_once_with_its_line(problems):
    text = """\
        defaults:
          dtypes:
            - float64
            - flaot32
        ops:
          - name: a
            target: opss.py:f
            inputs:
              x: {shape: [2, Chanels]}
            params: {channels: 3}
            repeets: 3
            eps: -1
            eps: 1
          - name: a
            kernel: conv
            fault: surplus-thread
            expect: kink
    """
    found = problems(text, only=("aa",), device="gpu")
    assert found[:2] == [
        "--device: unknown device 'gpu'; did you mean 'cuda'?",
        "--only: unknown op 'aa'; did you mean 'a'?",
    ]
    assert found[3].startswith("spec.yaml:7: target: no file 'opss.py' in ")
    assert found[3].endswith("did you mean 'ops.py'?")
    assert [found[2], *found[4:]] == [
        "spec.yaml:4: dtypes: unknown dtype 'flaot32'; did you mean 'float32'?",
        "spec.yaml:9: undefined param 'Chanels'; did you mean 'channels'?",
        "spec.yaml:11: unknown key 'repeets'; did you mean 'repeats'?",
        "spec.yaml:12: eps: expected a number above 0, not -1",
        "spec.yaml:13: duplicate key 'eps', first on line 12",
        "spec.yaml:14: duplicate op name 'a', first at spec.yaml:6",
        "spec.yaml:16: unknown conv fault 'surplus-thread'; did you mean 'surplus-threads'?",
        "spec.yaml:17: expect: unknown verdict 'kink'; did you mean 'precision/kink'?",
    ]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "under 'ops:'"),
        ("ops: []", "under 'ops:'"),
        ("ops: {a: {kernel: conv}}", "- name:"),
        ("ops:\n\t- name: a", "spaces, not tabs"),
        ("```yaml\nops: []\n```", "take out the Markdown fence"),
        ("ops:\n  - name:\xa0a\n    target: torch.sin", "line 2 has a no-break space"),
        ("ops: [\n{name: a}\nx: 1", "starts on line 1"),
        (OP.replace("target: ", "target:\xa0"), "no-break space"),
        ("```yaml\n" + OP, "in '```yaml'"),
        (with_input("{size: 2}"), "{literal: "),
        (b"# caf\xe9\nops: []", "UTF-8"),
        (OP + "---\n" + OP, "one YAML document"),
        ("ops: !!python/name:os.getcwd", "tag"),
        ("eps: 1\n" + OP, "belongs in 'defaults'"),
        ("defaults: {name: a}\n" + OP, "its own name"),
        ("ops: [{kernel: conv}]", "needs a name"),
        ("ops: [{name: a}]", "needs 'target"),
        ("ops: [{name: a, targte: ops.py:f}]", "did you mean 'target'"),
        ("ops: [{name: a, target: ops.py:f}]", "'factory: "),
        (OP.replace("ops.py:f", "ops.py"), "file.py:name"),
        (OP.replace("ops.py:f", "ops.py.f"), "file.py:name"),
        (OP + "    inputs: [{shape: [1]}]", "not both"),
        (OP + "    fault: race", "needs 'kernel'"),
        (OP + "    init_args: [3]", "constructor: {"),
        (OP + "    kwargs: {dim=1}", "{name: value}"),
        (OP + "    atol: .nan", "a finite number"),
        (OP + "    eps: 1e-3, 1e-4", "square brackets"),
        (OP + "    eps: []", "at least one"),
        (OP + "    repeats: 0", "1 or more"),
        (OP + "    repeats: true", "not true"),
        (OP + "    seed: 1.5", "a whole number"),
        (OP + "    checks: gradgrad", "did you mean 'gradgradcheck'"),
        (OP + "    dtypes: int64", "no gradients"),
        (OP + "    expect: memory/kink", "did you mean 'precision/kink'"),
        (OP + "    params: {N: []}", "empty list"),
        (OP + "    params: {N: [.inf]}", "JSON"),
        (OP + "    params: {N: 1..9}", "{min: 1, max: 90}"),
        (OP + "    params: {N: {min: 1}}", "both ends"),
        (OP + "    params: {N: {min: 1, max: 9, step: 2}}", "{min: 1, max: 90}"),
        (OP + "    params: {N: {min: 9, max: 1}}", "above max"),
        (OP + "    params: {N: {min: 0.5, max: 1}}", "a whole number"),
        (KERNEL.replace("dcn", "corelation"), "did you mean 'correlation'"),
        (KERNEL + "    params: {chanels: 2}", "did you mean 'channels'"),
        (KERNEL + "    params: {channels: 1.5}", "a whole number"),
        (KERNEL + "    params: {channels: {min: 0, max: 4}}", "1 or more"),
        (KERNEL + "    target: ops.py:f", "does not go with"),
        (with_input("[2, 3]"), "{shape: [2, 3]}"),
        (with_input("{shap: [2]}"), "did you mean 'shape'"),
        (with_input("{size: [2]}"), "did you mean 'shape'"),
        (with_input("{shape: (2, 3)}"), "square brackets"),
        (with_input("{shape: [2], std: 2}"), "'scale'"),
        (with_input("{shape: [2], min: 2}"), "low: 0.5"),
        (with_input("{value: [1, 2]}"), "{values: [1, 2]}"),
        (with_input("{shape: [2], init: full}"), "values: 0.5"),
        (with_input("{shape: [2], init: normal, low: 0}"), "scale and offset"),
        (with_input("{shape: [2], low: 2}"), "below high"),
        (with_input("{shape: [2], dtype: long}"), "high: 8"),
        (with_input("{shape: [2], dtype: uint8, high: 300}"), "that uint8 holds"),
        (with_input("{shape: [2], dtype: bool, requires_grad: true}"), "cannot require grad"),
        (with_input("{values: [[1, 2], [3]]}"), "differ in length"),
        (with_input("{values: [0.5], dtype: int64}"), "not a whole number"),
        (with_input("{values: [1, 2], shape: [3]}"), "do not fill"),
        (with_input("{shape: [N-3]}"), "not -1 (with N=2)"),
        (with_input("{shape: [N/4]}"), "not 0.5"),
        (with_input("{shape: [1//(N-2)]}"), "by zero"),
        (with_input("{shape: [9**9**9**N]}"), "too large"),
        (with_input("{shape: [N*2]}", "{N: wide}"), "not a number"),
        (with_input("{shape: [len(N)]}"), "arithmetic such as"),
        (with_input("{shape: [N]}", "{}"), "params: {N: 3}"),
        (with_input("{shape: [2]}\n      y: $N"), "bare name"),
        (with_input("{shape: [2]}\n      y: (3, 3)"), "square brackets"),
        (with_input("{shape: [2]}\n      y: torch.randn(3)"), "no Python"),
        (with_input("{shape: [2]}").replace("x:", "- x:"), "no dashes"),
    ],
)
def test_one_mistake_gets_one_message_that_shows_the_way(problems, text, said):
    (problem,) = problems(text)
    assert said in problem


def test_a_range_that_fits_only_in_part_is_left_to_the_search(load):
    assert load(with_input("{shape: [N-3]}", "{N: {min: 1, max: 9}}"))[0].ranges.keys() == {"N"}


def test_bad_flags_are_problems(problems):
    assert problems(OP, seed=-1, repeats=0) == [
        "--seed: expected 0 or more, not -1",
        "--repeats: expected 1 or more, not 0",
    ]


def test_control_characters_are_escaped(problems):
    assert all(problem.isprintable() for problem in problems(OP + '    params: {"\\e[2J": 1}\n    "\\n": 1'))


LAUGHS = "x-0: &a0 [1]\n" + "".join(f"x-{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))
DEEP_BY_ALIAS = "x-0: &a0 [1]\n" + "".join(f"x-{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(40))
HUNDRED = str(list(range(1, 101)))
PAST_A_LIMIT = {
    "bytes": OP + "#" * limits.FILE_BYTES,
    "nesting limit": "ops: " + "[" * 200,
    "levels": DEEP_BY_ALIAS,
    "aliases expanded": LAUGHS,
    "10,000 aliases": "x-a: &a 1\nx-b: [" + "*a," * (limits.ALIASES + 1) + "]",
    "4,000,000 characters, aliases": f"x-a: &a {'a' * 900_000}\nx-b: [" + "*a," * 9000 + "]",
    "each op, the spec passes the limit of 4": f"defaults: {{target: {'a' * 9000}}}\nops: ["
    + "{}," * 500
    + "]",
    "no anchor": "ops: &a [*a]",
    "ops pass": "ops: [" + "{}," * (limits.OPS + 1) + "]",
    "defaults in each op": f"defaults: {{params: {{N: {HUNDRED}}}}}\nops: [" + "{}," * 1000 + "]",
    "alone passes": OP + "".join(f"    {key}: {HUNDRED}\n" for key in ("eps", "atol", "rtol", "nondet_tol")),
    "brings the run": OP + f"    repeats: 2000\n    params: {{N: {HUNDRED}}}",
}


@pytest.mark.parametrize("said", PAST_A_LIMIT)
def test_a_spec_past_a_limit_is_refused(problems, said):
    (problem,) = problems(PAST_A_LIMIT[said])
    assert said in problem


@pytest.mark.parametrize(
    "text",
    [
        OP + "".join(f"    key{n}: 1\n" for n in range(30_000)),
        OP + "    eps: [" + "x," * 30_000 + "]",
        OP + f"    params: {{{'p' * 1000}: 1}}\n    kwargs: {{a: {{shape: [Z]}}}}",
        "ops: [" + "{name: a, junk: 1}," * limits.OPS + "]\n" + "".join(f"k{n}: 1\n" for n in range(40)),
    ],
    ids=["keys", "values", "names", "ops"],
)
def test_a_refusal_is_short(problems, text):
    said = problems(text)
    assert len(said) <= limits.PROBLEMS + 1 and max(map(len, said)) < 600


def test_a_refusal_says_that_there_is_more(problems):
    *listed, last = problems(OP + "".join(f"    key{n}: 1\n" for n in range(40)))
    assert "'key0'" in listed[0] and "more problems" in last


KEYS = st.sampled_from([*schema.Op.model_fields, *schema.Tensor.model_fields, "min", "max", "literal", "N"])
WORDS = st.sampled_from(["N", "N-9", "conv", "ops.py:f", "randint", "bool", "~x/a.py:f", "a" * 300 + ".py:f"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.just(10**350) | st.floats() | st.text(max_size=5) | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=4),
    max_leaves=8,
)
MAPPINGS = st.dictionaries(KEYS, VALUES, max_size=3)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow])
@given(
    op=MAPPINGS, tensor=st.dictionaries(st.sampled_from([*schema.Tensor.model_fields]), VALUES, max_size=2)
)
def test_any_spec_gives_a_plan_or_a_spec_error(load, op, tensor):
    base = {"name": "a", "target": "ops.py:f", "inputs": [{"shape": [2]} | tensor], "params": {"N": 2}}
    with contextlib.suppress(SpecError):
        assert len(load(json.dumps({"ops": [base | op]}))) == 1

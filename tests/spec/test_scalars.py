import pytest

from gradcheck_cli.spec.document import read_scalar


@pytest.mark.parametrize(
    ("text", "value"),
    {
        "0x10": 16, "-0xFF": -255, "0xdead_beef": 0xDEADBEEF, "0x1e3": 483, "0o17": 15, "0b101": 5,
        "1_000": 1000, "010": 10, "1e3": 1000.0, "1:30": "1:30", "0x": "0x", "0o8": "0o8", "2x2": "2x2",
    }.items(),
)  # fmt: skip
def test_a_number_is_read_as_yaml_has_it(text, value):
    assert repr(read_scalar(text)) == repr(value)


def test_a_hexadecimal_number_reaches_the_op_as_a_number(load):
    [plan] = load(
        "ops: [{name: 0x10, target: ops.py:f, seed: 0x10, inputs: [{shape: [0o10]}, 0x10, '0x10']}]"
    )
    tensor, *rest = plan.source.arguments.args
    assert (plan.name, plan.seed, tensor.shape, rest) == ("0x10", 16, (8,), [16, "0x10"])


def test_minutes_and_seconds_are_refused_by_name(problems):
    [problem] = problems("ops: [{name: a, target: ops.py:f, inputs: [{shape: [1]}], timeout: 1:30}]")
    assert "timeout: expected a number, not '1:30'" in problem

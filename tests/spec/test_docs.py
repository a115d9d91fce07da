import json
import re
from importlib import resources
from pathlib import Path

import pytest

from gradcheck_cli.spec import limits, schema, words
from gradcheck_cli.spec.editors import json_schema
from tests.docs.pages import PAGES, blocks_of
from tests.ops.running import first_case, passes_gradcheck

MANUAL = "docs/spec.md"
OPS = """
import torch

def warp(image, flow, mode):
    return torch.nn.functional.grid_sample(image, flow, mode, align_corners=False)

warp_plain = warp

def pool(batch, index, weights, power):
    return (sum(batch["features"]) * batch["mask"])[index] ** power * weights
"""


@pytest.mark.usefixtures("own_imports")
@pytest.mark.parametrize(
    "example", blocks_of(MANUAL, "yaml"), ids=lambda text: re.search(r"name: (\w+)", text)[1]
)
def test_the_examples_load_and_their_ops_run(load, example):
    Path("ops.py").write_text(OPS + "".join(blocks_of(MANUAL, "python")))
    for plan in load(example):
        assert plan.expect or passes_gradcheck(first_case(plan))


def test_every_key_and_limit_is_in_the_manual():
    text = PAGES[MANUAL]
    keys = [
        *schema.Op.model_fields,
        *schema.Tensor.model_fields,
        *words.INIT.names,
        *words.TENSOR_DTYPE.names,
    ]
    assert [key for key in keys if f"`{key}`" not in text and f"`[{key}]`" not in text] == []
    stated = re.findall(r"\| ([\d,]+) \|", text.partition("## Limits")[2])
    names = "FILE_BYTES NESTING VALUES ALIASES OPS TRIALS SEARCH_BUDGET FORMULA_LENGTH CHARACTERS"
    assert stated == [f"{getattr(limits, name):,}" for name in names.split()]


def test_the_shipped_schema_is_current():
    shipped = resources.files("gradcheck_cli.spec") / "spec.schema.json"
    assert json.loads(shipped.read_bytes()) == json_schema(), "write json_schema() to spec.schema.json again"

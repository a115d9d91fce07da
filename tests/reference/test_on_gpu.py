from pathlib import Path

import pytest
import yaml

from gradcheck_cli.plans.cases import CASE
from gradcheck_cli.report.terminal import op_section
from gradcheck_cli.session import Session
from gradcheck_cli.spec import Overrides, load_specs

pytestmark = pytest.mark.gpu
AUTOTUNED = Path(__file__).with_name("autotuned.py")


def test_explore_finds_the_autotune_config_that_is_wrong(tmp_path):
    pytest.importorskip("triton")
    op = {"name": "op", "target": f"{AUTOTUNED}:Triple", "reference": f"{AUTOTUNED}:plain"}
    op |= {"inputs": {"x": {"shape": [1024, 1024]}}, "dtypes": ["bfloat16"], "checks": ["reference"]}
    (tmp_path / "spec.yaml").write_text(yaml.safe_dump({"ops": [op | {"repeats": 1, "explore": True}]}))
    with Session(jobs=1) as session:
        (result,) = session.run(load_specs([tmp_path / "spec.yaml"], Overrides())).ops
    assert result.defect and result.findings[0].params[CASE].startswith("config:1"), op_section(result)

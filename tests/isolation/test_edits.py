"""A session that outlives an edit checks the code as it is now."""

import importlib
import sys

import pytest
import torch

from gradcheck_cli import diagnose


@pytest.mark.usefixtures("own_imports")
def test_an_edited_module_is_imported_again(tmp_path):
    sys.path.insert(0, str(tmp_path))
    x = torch.ones(2, dtype=torch.float64, requires_grad=True)
    verdicts = []
    for body in ("x * x", "x * x.detach()"):
        (tmp_path / "edited.py").write_text(f"def op(x): return {body}")
        module = importlib.reload(importlib.import_module("edited"))
        verdicts.append(diagnose(module.op, x).verdict)
    assert verdicts == ["pass", "wrong-gradient"]

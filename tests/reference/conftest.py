from pathlib import Path

import pytest
import torch
import yaml

from gradcheck_cli.session.investigation import investigate
from gradcheck_cli.spec import Overrides, load_specs
from tests.in_process import ThisProcess

KERNELS = Path(__file__).with_name("kernels.py")


def inputs_of(target, shape):
    if target == "Attention":
        return {name: {"shape": list(shape)} for name in "qkv"}
    if target == "Loss":
        labels = {"shape": [shape[0]], "dtype": "int64", "init": "randint", "high": shape[1]}
        return {"logits": {"shape": list(shape)}, "labels": labels}
    return {"x": {"shape": list(shape)}, "w": {"shape": [shape[-1]]}}


@pytest.fixture
def plan_of(tmp_path):
    def plan_of(target, plain=None, fault=None, shape=(48, 64), case=None, overrides=(), **keys):
        op = {"name": "op", "target": f"{KERNELS}:{target}", "device": "cpu", "repeats": 2}
        op["inputs"] = inputs_of(target, shape) | {"fault": {"literal": fault}}
        if plain:
            op |= {"reference": f"{KERNELS}:{plain}", "checks": ["reference"], "dtypes": ["bfloat16"]}
        spec = tmp_path / "spec.yaml"
        spec.write_text(yaml.safe_dump({"ops": [op | keys | dict(overrides)]}, sort_keys=False))
        return load_specs([spec], Overrides(case=case))[0]

    return plan_of


@pytest.fixture
def diagnosis(plan_of):
    def diagnosis(*args, **keys):
        plan = plan_of(*args, **keys)
        return investigate(plan, ThisProcess(plan), "cpu")

    threads = torch.get_num_threads()
    yield diagnosis
    torch.set_num_threads(threads)

from dataclasses import replace
from pathlib import Path

import pytest
import yaml

from gradcheck_cli.session import Session
from gradcheck_cli.spec import Overrides, load_specs

OPS = Path(__file__).with_name("ops.py")


@pytest.fixture(scope="session")
def session():
    with Session(jobs=1) as session:
        yield session


@pytest.fixture
def examine(session):
    """Diagnoses a plan, without showing it the answer."""

    def examine(plan, **changes):
        run = session.run([replace(plan, expect=None, **changes)])
        if run.interrupted:
            raise KeyboardInterrupt
        return run.ops[0]

    return examine


@pytest.fixture
def plan_of(tmp_path):
    """The plan for an op of ops.py, or of another file."""

    def plan_of(name, shape=(6,), factory=None, file=OPS, **keys):
        op = {"name": name, "target": f"{file}:{name}", "device": "cpu", "repeats": 2}
        op |= {"factory": f"{file}:{factory}"} if factory else {"inputs": {"x": {"shape": list(shape)}}}
        spec = tmp_path / "spec.yaml"
        spec.write_text(yaml.safe_dump({"ops": [op | keys]}, sort_keys=False))
        return load_specs([spec], Overrides())[0]

    return plan_of

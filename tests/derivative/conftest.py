from pathlib import Path

import pytest

from tests.session.conftest import examine, plan_of, session  # noqa: F401

OPS = Path(__file__).with_name("ops.py")


@pytest.fixture
def diagnosed(examine, plan_of):  # noqa: F811
    """Diagnoses an op of ops.py on one seed."""
    return lambda name, shape=(3,), **keys: examine(plan_of(name, shape, file=OPS, repeats=1, **keys))

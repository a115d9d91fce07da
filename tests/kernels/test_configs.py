import pytest

from gradcheck_cli.plans.bundled_kernels import KERNELS
from gradcheck_cli.spec import Overrides, load_specs
from gradcheck_cli.system.environment import CONFIGS_DIR


def load(name):
    return load_specs([CONFIGS_DIR / name], Overrides())


def test_every_demo_op_says_what_it_expects():
    plans = load("demo.yaml")
    assert plans and all(plan.expect for plan in plans)


def test_every_kernel_is_checked_at_both_orders():
    plans = load("kernels.yaml")
    assert [plan.name.replace("-", "_") for plan in plans] == list(KERNELS)
    assert all(plan.checks == ("gradcheck", "gradgradcheck") for plan in plans)


@pytest.mark.parametrize("name", KERNELS)
def test_every_kernel_has_a_search(name):
    plans = load(f"search-{name.replace('_', '-')}.yaml")
    assert plans[0].expect is None
    assert all(plan.ranges for plan in plans)

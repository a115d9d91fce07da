import importlib

import pytest

from tests.capture.helpers import make_project


@pytest.fixture(scope="session")
def project(tmp_path_factory):
    return make_project(tmp_path_factory.mktemp("a project"))


@pytest.fixture
def ops(project, monkeypatch):
    monkeypatch.syspath_prepend(project)
    return importlib.import_module("sample_ops")


@pytest.fixture(scope="package", autouse=True)
def plain_surroundings():
    with pytest.MonkeyPatch.context() as patch:
        for name in ("GITHUB_ACTIONS", "FORCE_COLOR", "COLUMNS"):
            patch.delenv(name, raising=False)
        # Each run of pytest would pay for importing it.
        patch.setenv("PYTEST_ADDOPTS", "-p no:hypothesispytest")
        yield

"""pytest --gradcheck-doctor. Every pytest run loads this file, so it imports the rest only when asked."""

from __future__ import annotations

import argparse
import contextlib
import importlib

import pytest

_MARKER = (
    "gradcheck_doctor(allow, modes, explore, budget, max_error, skip): "
    "set these options of gradcheck-doctor for this test, or leave it out with skip=True."
)
_FLAG = "--gradcheck-doctor"
_SWITCHES = {
    "": "Add a diagnosis to the report of each test whose gradcheck or kernel fails.",
    "-all": "Diagnose passing tests too, and fail one that hides a defect.",
    "-strength": "Run each kernel test again with planted errors, and say how large a one it misses.",
    "-allow-harmless": "Let a failing check pass when its gradient is shown to be right.",
    "-explore": "Also try nearby sizes, extreme values and autotune configs.",
}
_VALUES = {
    "-max-error": ("E", "The relative error that an output or a gradient may have on purpose."),
    "-budget": ("SECONDS", "How long the whole diagnosis of one check may take."),
    "-allow": ("LIST", "Rules that the ops break on purpose: such as in-place, surrogate or RULE:NAME."),
    "-modes": ("LIST", "Also examine forward, vmap, compile, autocast, checkpoint or stream; or all."),
    "-json": ("FILE", "Write the diagnoses as JSON, for a baseline or for gradcheck-doctor report."),
    "-baseline": ("REPORT", f"An earlier {_FLAG}-json report. Only findings that are not in it fail a test."),
}


def pytest_addoption(parser: pytest.Parser, pluginmanager: pytest.PytestPluginManager) -> None:
    # pytest would rewrite the asserts in each module of a plugin's package, which takes seconds.
    getattr(pluginmanager.rewrite_hook, "_must_rewrite", set()).discard(__package__)
    group = parser.getgroup("gradcheck-doctor")
    for suffix, purpose in _SWITCHES.items():
        group.addoption(_FLAG + suffix, action="store_true", help=purpose)
    for suffix, (metavar, purpose) in _VALUES.items():
        action = "append" if metavar == "LIST" else "store"
        group.addoption(_FLAG + suffix, action=action, metavar=metavar, help=purpose)


def _is_asked(options: argparse.Namespace) -> bool:
    return any(value for name, value in vars(options).items() if name.startswith("gradcheck_doctor"))


def _hook_torch() -> None:
    with contextlib.suppress(Exception):  # the first test tries again, and reports it
        importlib.import_module("gradcheck_cli.tape.hooks").install()


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Hooks torch before any conftest, which may import kernels and make aliases of their functions."""
    if _is_asked(early_config.known_args_namespace):
        from gradcheck_cli.system.after_import import after_import

        after_import("torch", _hook_torch)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", _MARKER)
    if _is_asked(config.option):
        from gradcheck_cli.system.launching import NEEDS_FORK, can_fork

        if not can_fork():
            raise pytest.UsageError(NEEDS_FORK)
        from gradcheck_cli.capture.plugin.plugin import Plugin

        config.pluginmanager.register(Plugin(config), "gradcheck-doctor-active")

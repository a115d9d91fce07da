"""A pytest plugin for a library's own tests: it takes a sample of them, and may plant a fault in a kernel."""

import functools
import pkgutil

import pytest


def pytest_addoption(parser):
    parser.addoption("--sample", type=int, help="Run this many tests of each file, spread evenly.")
    parser.addoption(
        "--plant",
        help="MODULE:FUNCTION,POSITION,FACTOR[,last]: scale that gradient, or only its last column.",
    )


def _is_skipped(item):
    return item.get_closest_marker("skip") or any(
        m.args[0] is True for m in item.iter_markers("skipif") if m.args
    )


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if size := config.getoption("sample"):
        by_file = {}
        for item in items:
            if not _is_skipped(item):
                by_file.setdefault(item.path, []).append(item)
        items[:] = [
            tests[at]
            for tests in by_file.values()
            for at in sorted({(2 * step + 1) * len(tests) // (2 * size) for step in range(size)})
        ]
    if planted := config.getoption("plant"):
        _plant(*planted.split(","))


def _plant(name, position, factor, last=None):
    function = pkgutil.resolve_name(name)
    backward = function.backward

    @functools.wraps(backward)
    def faulty(ctx, *cotangents):
        gradients = backward(ctx, *cotangents)
        gradients = list(gradients) if isinstance(gradients, tuple) else [gradients]
        if (gradient := gradients[int(position)]) is not None:
            gradients[int(position)] = gradient = gradient.clone()
            (gradient[..., -1:] if last else gradient).mul_(float(factor))
        return tuple(gradients)

    function.backward = staticmethod(faulty)

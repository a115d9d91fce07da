"""Diagnose PyTorch gradient checks that fail, or fail only sometimes."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gradcheck_cli.api import assert_gradients, diagnose
    from gradcheck_cli.results.model import Finding, Fix, FixSettings, OpResult, Trial

__all__ = ["Finding", "Fix", "FixSettings", "OpResult", "Trial", "assert_gradients", "diagnose"]


def __getattr__(name: str) -> Any:
    # On first use, since pytest and the command line import this package and must not wait for torch.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from gradcheck_cli.system.launching import NEEDS_FORK, can_fork

    if not name[0].isupper() and not can_fork():
        raise ImportError(NEEDS_FORK)
    try:
        return getattr(
            importlib.import_module(".results.model" if name[0].isupper() else ".api", __name__), name
        )
    except AttributeError as error:  # which Python would report as a name that this package lacks
        raise ImportError(f"gradcheck-doctor itself failed to load: {error}") from error

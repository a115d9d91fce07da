"""A row for each mode."""

from __future__ import annotations

from gradcheck_cli.checks.base import Check

MODE_CHECKS: tuple[Check, ...] = ()

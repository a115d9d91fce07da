"""Writes a spec that repeats the check which a log shows, for its reader to finish."""

from __future__ import annotations

import re

from gradcheck_cli.explain.failure import LoggedFailure
from gradcheck_cli.rounding.formats import widest_dtype

_PLACEHOLDER_SHAPE = (4, 4)
_REFERENCE = "    reference: ops.py:my_reference  # the same function in plain torch"


def starter_spec(failures: list[LoggedFailure]) -> str:
    """Returns the text of a spec for the first failure, with the gaps filled from the others."""
    setups = [failure.setup for failure in failures]
    setup = setups[0].filled_from(setups)
    function = setup.function or "my_op"
    if setup.check == "reference":
        dtypes = [setup.dtype or "float32"]  # such kernels seldom have a float64
    else:
        # The wide dtype beside a narrow one is what tells rounding from a wrong gradient.
        dtypes = list(dict.fromkeys([setup.dtype or "float64", widest_dtype(setup.dtype or "float64")]))
    attribute = ".".join(part for part in function.split(".") if part.isidentifier() and part != "self")
    name = re.sub(r"[^A-Za-z0-9]+", "-", attribute.removesuffix(".apply")).strip("-") or "my-op"
    checks = ["reference"] if setup.check == "reference" else dict.fromkeys(["gradcheck", setup.check])
    lines = [
        "# Put in your op and its inputs, then pass this file to: gradcheck-doctor run",
        "ops:",
        f'  - name: "{name}"',
        f"    target: ops.py:{attribute or 'my_op'}  # file.py:attr beside this spec, or package.module:attr",
        *([_REFERENCE] if setup.check == "reference" else []),
        f"    device: {setup.device or 'auto'}",
        f"    dtypes: [{', '.join(dtypes)}]",
        f"    checks: [{', '.join(checks)}]",
        *([f"    modes: [{setup.mode}]"] if setup.mode else []),
        *(f"    {key}: {value!r}" for key, value in setup.settings.items()),
        *_inputs(setup.shapes),
    ]
    if example := next((one.example for one in setups if one.example), None):
        drawn = ", ".join(f"{key}: {value}" for key, value in example.items())
        lines += [
            "    # The failing example; shapes and arguments can use these names.",
            f"    # params: {{{drawn}}}",
        ]
    return "\n".join(lines) + "\n"


def _inputs(shapes: tuple[tuple[int, ...], ...]) -> list[str]:
    remark = (
        "shapes that the log shows; make them the op's arguments, in order, and keep them small"
        if shapes
        else "the log shows no shapes; list the op's arguments, in order"
    )
    return [
        f"    inputs:  # {remark}",
        *(f"      x{n}: {{shape: {list(shape)}}}" for n, shape in enumerate(shapes or [_PLACEHOLDER_SHAPE])),
    ]

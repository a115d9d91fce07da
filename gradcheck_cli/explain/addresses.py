"""Reads the address of a bad access, which tells a null pointer from an overrun."""

from __future__ import annotations

from gradcheck_cli.explain.failure import Guess, Interpretation, LoggedSetup
from gradcheck_cli.explain.log import Log

_NEVER_MAPPED = 0x10000  # Linux and Windows keep the addresses below this free, to catch null pointers
_REACH = 2500  # a template's name can be that long
_ADDRESS = (
    r"(?:address[:=]?|access (?:to|at)|_address at|(?:reading|writing)(?: location)?|\(@|si_addr=) ?"
    r"(?P<hex>0x[0-9a-f]{1,16}\b|\(nil\)|null\b)|segfault at (?P<bare>[0-9a-f]{1,16}) ip"
)


def read_address(
    log: Log, earliest: int, position: int, end: int, setup: LoggedSetup
) -> Interpretation | None:
    # Addresses in shared and local memory are offsets, which start at 0.
    if log.search(r"(?:shared|local)_{0,2} (?:read|write|atomic|address)", position, position + 60):
        return None
    found = log.search(_ADDRESS, position, min(end, position + _REACH))
    if found is None:
        return None
    printed = found["hex"] or found["bare"]
    address = 0 if printed in ("(nil)", "null") else int(printed, 16)
    if address >= _NEVER_MAPPED:
        return None
    where = f"{address} bytes past address 0" if address else "at address 0"
    why = f"The access was {where}, where no tensor lies. That is a null pointer, and no overrun."
    step = (
        "Find the pointer that is null: an optional tensor that was not passed, a gradient that is not "
        "needed, a tensor with no elements, or an allocation that failed."
    )
    guess = Guess("memory", "crash", "medium", why, ("error",), step)
    return Interpretation(guess, [log.clue(why, position, found.start())], "A null pointer was followed.")

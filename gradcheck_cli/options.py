"""The options that a spec, the commands, pytest and the Python API all take."""

from __future__ import annotations

import difflib
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from numbers import Real

from gradcheck_cli.plan import OpPlan

IN_PLACE = ("overwrites-cotangent", "overwrites-input", "single-backward")
RULES = (*IN_PLACE, "surrogate")
MODES = ("forward", "vmap", "compile", "autocast", "checkpoint")
RULE_GROUPS = {"in-place": IN_PLACE}
MODE_GROUPS = {"all": MODES}

Names = str | Iterable[str] | None  # each may be a list with commas


def _read_names(
    kind: str, given: object, known: tuple[str, ...], groups: Mapping[str, tuple[str, ...]]
) -> tuple[str, ...]:
    texts = (
        given if isinstance(given, Iterable) and not isinstance(given, str) else [given] * (given is not None)
    )
    chosen: set[str] = set()
    for name in (part.strip() for text in texts for part in str(text).split(",")):
        folded, choices = name.lower().replace("_", "-"), [*groups, *known]
        if name and folded not in choices:
            close = difflib.get_close_matches(folded[:80], choices, n=1)
            hint = f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(choices)}"
            raise ValueError(f"unknown {kind} {name[:80]!r}; {hint}")
        chosen.update(groups.get(folded, [folded]))
    return tuple(name for name in known if name in chosen)


def read_rules(given: object) -> tuple[str, ...]:
    """Returns the rules that these names and groups stand for. Raises ValueError for an unknown one."""
    return _read_names("rule", given, RULES, RULE_GROUPS)


def read_modes(given: object) -> tuple[str, ...]:
    """Returns the modes that these names stand for. Raises ValueError for an unknown one."""
    return _read_names("mode", given, MODES, MODE_GROUPS)


def _shortest(names: tuple[str, ...], groups: Mapping[str, tuple[str, ...]]) -> str:
    for group, members in groups.items():
        if set(members) <= set(names):
            names = (group, *(name for name in names if name not in members))
    return ",".join(names)


@dataclass(frozen=True)
class PlanOptions:
    allow: tuple[str, ...] = ()
    modes: tuple[str, ...] = ()
    explore: bool = False
    budget: float | None = None

    @classmethod
    def read(
        cls, allow: Names = None, modes: Names = None, explore: bool = False, budget: object = None
    ) -> PlanOptions:
        """Reads what a user gave. Raises ValueError, whose message starts with the key."""
        if budget is not None and (
            not isinstance(budget, Real) or isinstance(budget, bool) or not 0 < float(budget) < math.inf
        ):
            raise ValueError(f"budget: give a positive number of seconds, not {budget!r}")
        names = []
        for key, read, given in (("allow", read_rules, allow), ("modes", read_modes, modes)):
            try:
                names.append(read(given))
            except ValueError as error:
                raise ValueError(f"{key}: {error}") from None
        return cls(names[0], names[1], bool(explore), float(budget) if isinstance(budget, Real) else None)

    def apply(self, plan: OpPlan) -> OpPlan:
        """Returns the plan with those that were given in place of its own."""
        return replace(plan, **{key: value for key, value in vars(self).items() if value})

    def flags(self, prefix: str = "--") -> list[str]:
        """Returns the words of a command line that gives these options."""
        words = {
            "allow": _shortest(self.allow, RULE_GROUPS),
            "modes": _shortest(self.modes, MODE_GROUPS),
            "budget": f"{self.budget:g}" if self.budget else "",
        }
        given = [word for key, value in words.items() if value for word in (f"{prefix}{key}", value)]
        return [*given, *[f"{prefix}explore"] * self.explore]

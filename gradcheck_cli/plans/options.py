"""The options that a spec, the commands, pytest and the Python API all take."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from numbers import Real

from gradcheck_cli.plans.plan import OpPlan
from gradcheck_cli.results.quoting import unknown

IN_PLACE = ("overwrites-cotangent", "overwrites-input", "single-backward")
RULES = (*IN_PLACE, "surrogate", "stop-gradient", "contiguous-input", "no-gradient")
MODES = ("forward", "vmap", "compile", "autocast", "checkpoint", "stream")
RULE_GROUPS = {"in-place": IN_PLACE}
MODE_GROUPS = {"all": MODES}

Names = str | Iterable[str] | None  # each may be a list with commas


_COMMA = re.compile(r",(?![^\[]*\])")  # one in brackets belongs to a name, such as test_norm[2,3]


def _entries(given: object) -> list[str]:
    if given is None:
        return []
    texts = list(given) if isinstance(given, Iterable) and not isinstance(given, str | Mapping) else [given]
    if any(isinstance(text, Mapping) for text in texts):
        raise ValueError("expected a word, not a mapping; put no space after a colon")
    return [entry for text in texts for part in _COMMA.split(str(text)) if (entry := part.strip())]


def _members(
    kind: str, word: str, known: tuple[str, ...], groups: Mapping[str, tuple[str, ...]]
) -> tuple[str, ...]:
    folded, choices = word.lower().replace("_", "-"), [*groups, *known]
    if folded not in choices:
        raise ValueError(unknown(kind, word, choices))
    return groups.get(folded, (folded,))


def read_rules(given: object) -> tuple[str, ...]:
    """Returns each RULE or RULE:NAME that these entries stand for. Raises ValueError for an unknown rule."""
    chosen: set[tuple[str, int]] = set()
    for entry in _entries(given):
        word, colon, name = (part.strip() for part in entry.partition(":"))
        rules = _members("rule", word, RULES, RULE_GROUPS)
        if colon and not name:
            raise ValueError(f"{entry!r} names nothing; write {word} or {word}:NAME")
        chosen.update((colon + name, RULES.index(rule)) for rule in rules)
    return tuple(RULES[index] + suffix for suffix, index in sorted(chosen))


def read_modes(given: object) -> tuple[str, ...]:
    """Returns the modes that these names stand for. Raises ValueError for an unknown one."""
    chosen = {mode for word in _entries(given) for mode in _members("mode", word, MODES, MODE_GROUPS)}
    return tuple(mode for mode in MODES if mode in chosen)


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
        return [*given, f"{prefix}explore"] if self.explore else given

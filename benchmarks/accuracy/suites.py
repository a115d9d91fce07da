"""A suite is a folder with a spec.yaml in which every op has an `expect`.

The spec's optional `x-at-fault` maps an op's name to the input that should be blamed.
"""

import argparse
from dataclasses import dataclass
from pathlib import Path

import yaml

from gradcheck_cli.plans.plan import OpPlan
from gradcheck_cli.spec import Overrides, load_specs

# Stated apart from the product's catalog, so that a mistake there cannot mark its own work.
DEFECTS = ("memory", "wrong-output", "wrong-gradient", "nondeterminism/race", "nondeterminism/state")
UNKNOWN = ("error", "inconclusive")


@dataclass(frozen=True)
class Answer:
    verdict: str
    defect: bool | None
    cause: str | None = None
    input: str | None = None
    summary: str = ""

    def __str__(self):
        label = f"{self.verdict}/{self.cause}" if self.cause else self.verdict
        return f"{label} in {self.input}" if self.input else label


@dataclass(frozen=True)
class Suite:
    spec: Path
    plans: list[OpPlan]
    truths: dict[str, Answer]

    @property
    def name(self):
        return self.spec.resolve().parent.name


def read_suite(folder):
    spec = Path(folder) / "spec.yaml"
    plans = load_specs([spec], Overrides())
    at_fault = yaml.safe_load(spec.read_bytes()).get("x-at-fault", {})
    return Suite(spec, plans, {plan.name: _truth(plan.expect, at_fault.get(plan.name)) for plan in plans})


def _truth(expect, input_at_fault):
    verdict, _, cause = expect.partition("/")
    defect = None if verdict in UNKNOWN else expect.startswith(DEFECTS)
    return Answer(verdict, defect, cause or None, input_at_fault)


def suite_parser(description):
    parser = argparse.ArgumentParser(description=description)
    every_suite = sorted(spec.parent for spec in Path(__file__).parent.glob("*/spec.yaml"))
    parser.add_argument("folders", nargs="*", default=every_suite, help="default: every suite")
    return parser


def share(hits):
    hits = list(hits)
    return f"{sum(hits)} of {len(hits)}"


def print_table(header, rows):
    for cells in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(cells), "|")

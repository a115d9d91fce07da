"""Scores `explain` on real logs, made by running stock checks on each op until one fails.

A log holds the warnings and the traceback, and never the op's name or source.
"""

import contextlib
import io
import tempfile
import traceback
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from stock import in_fresh_process, trials
from suites import Answer, print_table, read_suite, share, suite_parser
from torch.autograd.gradcheck import GradcheckError

from gradcheck_cli.explain import LoggedFailure, explain_text
from gradcheck_cli.explain.failure import CONFIDENCES
from gradcheck_cli.plans.plan import Setting

COLUMNS = ("Symptom right", "Verdict right", "Right or inconclusive")


@dataclass(frozen=True)
class Reading:
    op: str
    truth: Answer
    symptoms: set[str]  # those that describe the log
    failure: LoggedFailure | None

    @property
    def symptom_is_right(self):
        return self.failure is not None and self.failure.symptom in self.symptoms

    @property
    def verdict(self):
        return self.failure.verdict if self.failure else "inconclusive"

    @property
    def is_wrong(self):
        return self.verdict not in (self.truth.verdict, "inconclusive")

    def __str__(self):
        found = self.failure
        got = f"{found.symptom}, {found.verdict}/{found.cause}, {found.confidence}" if found else "nothing"
        return f"- {self.op}: expected {' or '.join(sorted(self.symptoms))}, {self.truth}; got {got}"


def run_as_script(script, check, case, setting):
    """The call is written out, so that the traceback shows the settings as a user would have typed them."""
    changed = [f"{key}={value}" for key, value in asdict(setting).items() if value != getattr(Setting, key)]
    script.write_text(f"torch.autograd.{check}({', '.join(['fn', 'inputs', *changed])})\n")
    exec(
        compile(script.read_text(), script, "exec"), {"torch": torch, "fn": case.call, "inputs": case.tensors}
    )


def first_failure(plan):
    """The log and the message of the op's first failing check, or None if there is none."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()) as log:
        try:
            for number, trial in enumerate(trials(plan)):
                run_as_script(Path(folder) / f"check_{number}.py", *trial)
        except GradcheckError as error:
            from_script = error.__traceback__.tb_next.tb_next
            traceback.print_exception(error.with_traceback(from_script))
            return log.getvalue(), str(error)
        except Exception:  # the op's own error, which is no gradient-check failure
            return None
    return None


def symptoms_of(message, truth):
    if "not reentrant" in message:
        return {"not-reentrant"}
    if "Jacobian mismatch" not in message:
        return {"backward-contract"}
    return (
        {"jacobian-mismatch", "non-finite"}
        if truth.cause in ("non-finite", "domain")
        else {"jacobian-mismatch"}
    )


def read_logs(suite, keep_in):
    for plan in suite.plans:
        if failed := in_fresh_process(first_failure, plan, if_it_crashes=None):
            (log, message), truth = failed, suite.truths[plan.name]
            if keep_in:
                (keep_in / f"{suite.name}-{plan.name}.txt").write_text(log)
            failure = next(iter(explain_text(log)), None)
            yield Reading(f"{suite.name}/{plan.name}", truth, symptoms_of(message, truth), failure)


def scores(readings):
    return (
        share(reading.symptom_is_right for reading in readings),
        share(reading.verdict == reading.truth.verdict for reading in readings),
        share(not reading.is_wrong for reading in readings),
        *(
            share(
                each.is_wrong for each in readings if each.failure and each.failure.confidence == confidence
            )
            for confidence in CONFIDENCES
        ),
    )


def main():
    parser = suite_parser(__doc__)
    parser.add_argument("--logs", type=Path, metavar="FOLDER", help="keep the logs here")
    options = parser.parse_args()
    if options.logs:
        options.logs.mkdir(parents=True, exist_ok=True)

    suites = {suite.name: list(read_logs(suite, options.logs)) for suite in map(read_suite, options.folders)}
    header = ("Suite", *COLUMNS, *(f"Wrong at {confidence} confidence" for confidence in CONFIDENCES))
    print_table(header, [(name, *scores(readings)) for name, readings in suites.items()])
    mistakes = [
        each
        for readings in suites.values()
        for each in readings
        if each.is_wrong or not each.symptom_is_right
    ]
    print("", *mistakes, sep="\n")


if __name__ == "__main__":
    main()

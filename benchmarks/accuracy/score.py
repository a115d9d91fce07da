"""Scores gradcheck-doctor beside torch's own checks, and exits with 1 if it gets any op wrong.

A defect is missed unless it is called one, so `inconclusive` on a defect is a miss.
"""

import json
import subprocess
import sys

from stock import fast_mode_answer, in_fresh_process, retry_answer, stock_answer
from suites import Answer, print_table, read_suite, share, suite_parser

BASELINES = {
    "stock gradcheck": stock_answer,
    "fast_mode": fast_mode_answer,
    "retry in float64, else loosen": retry_answer,
}
COLUMNS = ("Defects missed", "Correct ops blamed", "Verdicts right", "Causes right", "Inputs named")
CRASH = Answer("memory", defect=True)


def doctor_answers(suite, jobs):
    command = [sys.executable, "-m", "gradcheck_cli", "run", suite.spec, "--jobs", str(jobs), "--json", "-"]
    report = subprocess.run(command, stdout=subprocess.PIPE).stdout
    if not report:
        sys.exit(f"gradcheck-doctor gave no report for {suite.spec}")
    answers = {}
    for op in json.loads(report)["ops"]:
        finding = op["findings"][0] if op["findings"] else {"input": None, "summary": ""}
        answers[op["name"]] = Answer(
            op["verdict"], op["defect"], op["cause"], finding["input"], finding["summary"]
        )
    return answers


def is_right(answer, truth):
    """A label may leave the cause or the input open."""
    return (
        (answer.verdict, answer.defect) == (truth.verdict, truth.defect)
        and truth.cause in (None, answer.cause)
        and truth.input in (None, answer.input)
    )


def verdict_scores(pairs):
    return (
        share(not answer.defect for answer, truth in pairs if truth.defect),
        share(bool(answer.defect) for answer, truth in pairs if truth.defect is False),
        share((answer.verdict, answer.defect) == (truth.verdict, truth.defect) for answer, truth in pairs),
    )


def detail_scores(pairs):
    return (
        share(answer.cause == truth.cause for answer, truth in pairs if truth.cause),
        share(answer.input == truth.input for answer, truth in pairs if truth.input),
    )


def main():
    parser = suite_parser(__doc__)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--no-baselines", action="store_true")
    options = parser.parse_args()

    rows, mistakes = [], []
    for suite in map(read_suite, options.folders):
        answers = doctor_answers(suite, options.jobs)
        if all(answer.verdict == "skipped" for answer in answers.values()):
            continue
        pairs = [(answers[name], truth) for name, truth in suite.truths.items()]
        rows.append((suite.name, "gradcheck-doctor", *verdict_scores(pairs), *detail_scores(pairs)))
        mistakes += [
            f"- {suite.name}/{name}: expected {truth}, got {answers[name]}. {answers[name].summary}"
            for name, truth in suite.truths.items()
            if not is_right(answers[name], truth)
        ]
        for title, baseline in () if options.no_baselines else BASELINES.items():
            pairs = [
                (in_fresh_process(baseline, plan, CRASH), suite.truths[plan.name]) for plan in suite.plans
            ]
            rows.append((suite.name, title, *verdict_scores(pairs), "n/a", "n/a"))

    print_table(("Suite", "Method", *COLUMNS), rows)
    print("", *mistakes, sep="\n")
    return 1 if mistakes else 0


if __name__ == "__main__":
    sys.exit(main())

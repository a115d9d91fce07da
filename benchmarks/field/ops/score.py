"""Scores gradcheck-doctor on a round of released ops, as they are and with planted faults, by each way in.

It exits with 1 on a false verdict. An `error` or an `inconclusive` is unsettled, and is counted apart.
"""

import argparse
import dataclasses
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import yaml
from cases import cases_of

from gradcheck_cli import diagnose

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parents[1] / "accuracy"))
from suites import print_table, share  # noqa: E402

COLUMNS = ("Way in", "Real bugs excused", "Planted faults excused", "Correct ops blamed", "Unsettled")


def preamble(round_name):
    return ["from cases import cases_of", f"globals().update(cases_of({round_name!r}))"]


def command(folder, name, *arguments):
    """The ops in the report of one command."""
    path = os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")]))
    line = [sys.executable, "-m", "gradcheck_cli", name, "--jobs", "1", "--json", "-", *arguments]
    done = subprocess.run(line, cwd=folder, env=os.environ | {"PYTHONPATH": path}, stdout=subprocess.PIPE)
    return json.loads(done.stdout)["ops"]


def by_spec(round_name, cases, folder):
    ops = [
        {
            "name": name,
            "target": f"named.py:{name}.call",
            "factory": f"named.py:{name}.inputs",
            "dtypes": [case.dtype],
            "allow": [case.allow] if case.allow else [],
        }
        for name, case in cases.items()
    ]
    (folder / "named.py").write_text("\n".join(preamble(round_name)))
    (folder / "spec.yaml").write_text(
        yaml.safe_dump({"defaults": {"device": "cpu", "repeats": 2}, "ops": ops})
    )
    return {op["name"]: op for op in command(folder, "run", "spec.yaml")}


def by_api(round_name, cases, folder):
    return {
        name: dataclasses.asdict(diagnose(*case.arguments(), allow=case.allow))
        for name, case in cases.items()
    }


def by_watch(round_name, cases, folder):
    """One script for each value of --allow, with a line for each check, since a call is named by its line."""
    results, start = {}, ["from torch.autograd import gradcheck", *preamble(round_name)]
    for allow in dict.fromkeys(case.allow for case in cases.values()):
        names = [name for name, case in cases.items() if case.allow == allow]
        (folder / "checks.py").write_text("\n".join(start + [f"gradcheck(*{n}.arguments())" for n in names]))
        flags = ["--allow", allow] if allow else []
        ops = {op["name"]: op for op in command(folder, "watch", "--keep-going", *flags, "checks.py")}
        unreached = {"verdict": "not reached", "cause": None, "defect": None, "findings": []}
        results |= {
            n: ops.get(f"checks.py:{line}", unreached) for line, n in enumerate(names, len(start) + 1)
        }
    return results


WAYS = {"spec": by_spec, "api": by_api, "watch": by_watch}


def scores(cases, results):
    pairs = [(case, results[name]["defect"]) for name, case in cases.items()]
    return (
        share(defect is False for case, defect in pairs if case.defect and not case.planted),
        share(defect is False for case, defect in pairs if case.planted),
        share(defect is True for case, defect in pairs if not case.defect),
        share(defect is None for _, defect in pairs),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("round", choices=sorted(path.stem for path in HERE.glob("round_*.py")))
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=list(WAYS))
    parser.add_argument("--only", nargs="+", metavar="NAME", help="these cases alone")
    parser.add_argument("--json", type=Path, metavar="FILE", help="save every result")
    options = parser.parse_args()

    cases = cases_of(options.round)
    cases = {name: cases[name] for name in options.only or cases}
    with tempfile.TemporaryDirectory() as folder:
        results = {way: WAYS[way](options.round, cases, Path(folder)) for way in options.ways}
    if options.json:
        options.json.write_text(json.dumps(results, default=str))
    print_table(COLUMNS, [(way, *scores(cases, found)) for way, found in results.items()])
    missed = [
        (way, name, op)
        for way, found in results.items()
        for name, op in found.items()
        if op["defect"] != bool(cases[name].defect)
    ]
    for way, name, op in missed:
        said = [finding["summary"] for finding in op["findings"][:1]]
        print(f"- {name}, by {way}: {op['verdict']}/{op['cause']}.", *said)
    return 1 if any(op["defect"] is not None for _, _, op in missed) else 0


if __name__ == "__main__":
    sys.exit(main())

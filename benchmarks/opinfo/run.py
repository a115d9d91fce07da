"""Runs gradcheck-doctor in float32 on one sample of each of torch's OpInfo operators."""

import argparse
import json
import subprocess
import sys
import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from samples import choose_sample, operators, save_sample

from gradcheck_cli.checks.failures import headline
from gradcheck_cli.checks.memory.inquiry import check_memory
from gradcheck_cli.isolation.fork_server import ForkServer
from gradcheck_cli.isolation.messages import Assignment, Point
from gradcheck_cli.isolation.op_workers import OpWorkers
from gradcheck_cli.plans.options import MODES
from gradcheck_cli.spec import Overrides, load_specs

REPLAY = Path(__file__).resolve().with_name("replay.py")


def write_spec(folder, ops, device):
    """Returns the spec's path, and the names of the operators that have no sample to check."""
    entries, left_out = [], []
    for name, op in ops.items():
        if sample := choose_sample(op, device):
            path = folder / f"{len(entries)}.pickle"
            save_sample(sample, path)
            entries.append({"name": name, "params": {"path": str(path)}})
        else:
            left_out.append(name)
    defaults = {
        "target": f"{REPLAY}:call",
        "factory": f"{REPLAY}:load_sample",
        "device": device,
        "dtypes": ["float32"],
        "repeats": 1,
    }
    spec = folder / "spec.yaml"
    spec.write_text(json.dumps({"defaults": defaults, "ops": entries}, indent=1))
    return spec, left_out


def run_doctor(spec, jobs, modes):
    command = [sys.executable, "-m", "gradcheck_cli", "run", spec, "--jobs", str(jobs), "--json", "-"]
    command += ["--modes", modes] if modes else []
    return subprocess.run(command, stdout=subprocess.PIPE).stdout or sys.exit(
        "gradcheck-doctor gave no report"
    )


def probe_memory(spec, device, jobs):
    """The memory probe alone, which takes one process for each operator where a whole run takes five."""
    fork_server = ForkServer()

    def probe(plan):
        workers = OpWorkers(fork_server, Assignment(plan.source, device), plan.timeout)
        return plan.name, check_memory(workers, Point(1, "float32", 0, plan.swept_choices()[0]))

    with closing(fork_server), ThreadPoolExecutor(jobs) as pool:
        checks = []
        for name, check in pool.map(probe, load_specs([spec], Overrides())):
            checks.append(check)
            print(f"{len(checks)} {name}", file=sys.stderr)
            unchecked = filter(None, (check.gave_up and headline(check.gave_up), check.unguarded))
            for remark in (*(found.summary for found in check.findings), *check.notes, *unchecked):
                print(f"- {name}: {remark}")
    print(f"Memory findings in {sum(bool(check.findings) for check in checks)} of {len(checks)} operators.")


def print_results(report, left_out):
    ops = report["ops"]
    others = [op for op in ops if op["defect"] is not False or op["verdict"] == "skipped"]
    cleared = len(ops) - len(others)
    print(", ".join(f"{key} {value}" for key, value in report["environment"].items()))
    print(f"Cleared {cleared} of {len(ops)} operators ({cleared / len(ops):.1%}).\n")
    for op in others:
        label = "/".join(filter(None, (op["verdict"], op["cause"])))
        print(f"- {op['name']}: {label}.", *(finding["summary"] for finding in op["findings"][:1]))
    for mode in MODES:
        if examined := sum(mode in op["checked"] for op in ops):
            refused = sum(any(f"refuses the mode {mode}" in note for note in op["notes"]) for op in ops)
            print(f"\n{mode}: examined in {examined}; {refused} refuse it, or one of its ways.")
    if left_out:
        print(f"\nLeft out, having no non-empty differentiable sample: {', '.join(left_out)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--only", nargs="+", action="extend", metavar="NAME", help="such as linalg.solve")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--json", type=Path, metavar="FILE", help="save the whole report")
    parser.add_argument(
        "--keep", type=Path, metavar="FOLDER", help="keep the spec and samples, to rerun an op"
    )
    parser.add_argument("--every", type=int, default=1, metavar="N", help="take every Nth operator")
    parser.add_argument("--modes", metavar="LIST", help="such as forward,vmap")
    parser.add_argument("--memory-only", action="store_true")
    options = parser.parse_args()

    ops = operators(options.device)
    if unknown := [name for name in options.only or () if name not in ops]:
        parser.error(f"no operator with a float32 backward on {options.device}: {', '.join(unknown)}")
    warnings.simplefilter("ignore")  # many samples use deprecated forms on purpose
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.keep or Path(scratch)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        names = list(options.only or ops)[:: options.every]
        spec, left_out = write_spec(folder, {name: ops[name] for name in names}, options.device)
        if options.memory_only:
            probe_memory(spec, options.device, options.jobs)
            return
        report = run_doctor(spec, options.jobs, options.modes)
    if options.json:
        options.json.write_bytes(report)
    print_results(json.loads(report), left_out)


if __name__ == "__main__":
    main()

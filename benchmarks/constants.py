"""Halves and doubles the constants of the checks, and lists those that change a benchmark op's verdict.

A run for each constant would take hours. So a group of constants from different files changes at once, on the
ops that reach the code of any of them, and a group that changes a verdict is halved down to its causes. Two
changes that cancel are missed. Only quick ops take part, on one seed, without the memory probe and the fix.
"""

import argparse
import ast
import importlib.machinery
import multiprocessing
import signal
import sys
from pathlib import Path

import torch._dynamo  # before the forks, which would each import it

FOLDER = Path(__file__).resolve().parent
PACKAGE = FOLDER.parent / "gradcheck_cli"
SUITES = ("accuracy/development", "accuracy/holdout", "accuracy/modern", "reference/suite", "modes/suite")
ROOMS = ("checks", "numerics", "rounding", "plans/cost.py")
NEEDS_WORKERS = ("memory", "error", "nondeterminism/race", "nondeterminism/state")
GROUPS = 6
FOLLOWED = 3  # of the ops that a group changes, while it is halved
QUICK_SECONDS, MOST_SECONDS = 1.0, 15  # of CPU time, for an op to take part, and with constants changed
ARITHMETIC = (ast.BinOp, ast.UnaryOp, ast.Tuple, ast.operator, ast.unaryop, ast.Load)


def is_numeric(node):
    parts = [part for part in ast.walk(node) if not isinstance(part, ARITHMETIC)]
    return bool(parts) and all(type(getattr(part, "value", None)) in (int, float) for part in parts)


def definitions(tree):
    """Yields the name and the expression of each constant that is written in numbers alone."""
    for node in tree.body:
        if isinstance(node, ast.Assign) and is_numeric(node.value):
            target = node.targets[0]
            names, values = (
                (target.elts, node.value.elts) if hasattr(target, "elts") else ([target], [node.value])
            )
            yield from ((name.id, value) for name, value in zip(names, values, strict=True))


def all_constants():
    files = [
        file for room in ROOMS for file in sorted(PACKAGE.glob(room if "." in room else f"{room}/**/*.py"))
    ]
    return [
        f"{f.relative_to(PACKAGE)}:{name}"
        for f in files
        for name, _ in definitions(ast.parse(f.read_bytes()))
    ]


def scaled(value, factor):
    """A share near 1 has its distance from 1 scaled, and a count stays a count."""
    if isinstance(value, tuple):
        return tuple(scaled(each, factor) for each in value)
    if isinstance(value, int):
        return round(value * factor) or (1 if value else 0)
    return 1 - (1 - value) * factor if 0.5 < value < 1 or 1 < value < 2 else value * factor


def import_with(constants, factor):
    """Rewrites the constants as their modules load, so that what is derived from them follows."""
    get_code = importlib.machinery.SourceFileLoader.get_code

    def rewriting(loader, module):
        names = {
            name for file, name in (c.split(":") for c in constants) if PACKAGE / file == Path(loader.path)
        }
        if not names:
            return get_code(loader, module)
        tree = ast.parse(loader.get_data(loader.path))
        new = {id(v): scaled(eval(ast.unparse(v)), factor) for name, v in definitions(tree) if name in names}

        class Rewriter(ast.NodeTransformer):
            def visit(self, node):
                return ast.Constant(new[id(node)]) if id(node) in new else self.generic_visit(node)

        return compile(ast.fix_missing_locations(Rewriter().visit(tree)), loader.path, "exec")

    importlib.machinery.SourceFileLoader.get_code = rewriting


def in_fork(work, *arguments):
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe(duplex=False)
    child = context.Process(target=lambda: theirs.send(work(*arguments)))
    child.start()
    theirs.close()
    try:
        return ours.recv()
    except EOFError:
        return "died"
    finally:
        child.join()


class Settled(BaseException):
    """Carries a result out before its fix is run."""


def verdict(plan, with_reach):
    """Returns the op's verdict, and the file and global names of each function that ran."""
    from gradcheck_cli.checks.memory.data import MemoryReport, SweepMemory
    from gradcheck_cli.results.model import label
    from gradcheck_cli.session.investigation import investigate
    from tests.in_process import ThisProcess

    class Unguarded(ThisProcess):
        def ask(self, request, *, fresh=False):
            return MemoryReport() if isinstance(request, SweepMemory) else super().ask(request)

    def stop(result):
        raise Settled(result)

    ran = set()
    signal.setitimer(signal.ITIMER_PROF, QUICK_SECONDS if with_reach else MOST_SECONDS)
    if with_reach:
        sys.settrace(lambda frame, event, argument: ran.add(frame.f_code))
    try:
        result = investigate(plan, Unguarded(plan, isolated=True), "cpu", on_verdict=stop)
    except Settled as settled:
        (result,) = settled.args
    sys.settrace(None)
    ours = [code for code in ran if code.co_filename.startswith(str(PACKAGE)) and code.co_name != "<module>"]
    names = {
        f"{Path(c.co_filename).relative_to(PACKAGE)}:{n}" for c in ours for n in c.co_names if n.isupper()
    }
    return label(result), names


def verdicts(constants, factor, ops=None):
    import_with(constants, factor)
    from gradcheck_cli.checks import CHECKS
    from gradcheck_cli.spec import Overrides, load_specs

    for check in CHECKS:
        check.probes()
    importlib.import_module("gradcheck_cli.session.investigation")
    importlib.import_module("tests.in_process")
    suites = [s for s in SUITES if ops is None or any(op.startswith(s) for op in ops)]
    plans = {
        f"{suite}/{plan.name}": plan
        for suite in suites
        for plan in load_specs([FOLDER / suite / "spec.yaml"], Overrides(repeats=1, device="cpu"))
        if not (plan.expect or "").startswith(NEEDS_WORKERS) and "compile" not in plan.modes
    }
    results = {op: in_fork(verdict, plans[op], ops is None) for op in (plans if ops is None else ops)}
    return {op: ("died", set()) if result == "died" else result for op, result in results.items()}


def reaches(names, constant):
    name = constant.partition(":")[2]
    return constant in names or (name[0] != "_" and any(each.endswith(f":{name}") for each in names))


def changes(group, factor, usual):
    """Returns the new verdict of each of these ops that has one."""
    now = in_fork(verdicts, group, factor, list(usual))
    now = dict.fromkeys(usual, ("died",)) if now == "died" else now
    return {op: now[op][0] for op in usual if now[op][0] != usual[op][0]}


def halve(group, factor, usual):
    """Returns the smallest part found of a group that changes these ops."""
    for half in (group[::2], group[1::2]) if len(group) > 1 else ():
        if changed := changes(half, factor, usual):
            return halve(half, factor, {op: usual[op] for op in changed})
    return group


def causes(group, factor, usual):
    """Yields each constant that changes a verdict, or the few that do so together, with the changes."""
    changed = changes(group, factor, usual)
    while changed:
        cause = halve(group, factor, {op: usual[op] for op in list(changed)[:FOLLOWED]})
        group = [constant for constant in group if constant not in cause]
        left = changes(group, factor, {op: usual[op] for op in changed})
        yield cause, [f"{op}: {usual[op][0]} -> {now}" for op, now in changed.items() if left.get(op) != now]
        changed = left if group else {}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", default=[""], help="only constants whose file or name holds one")
    words = parser.parse_args().words
    torch.set_num_threads(1)
    sys.path.insert(0, str(FOLDER.parent))
    usual = {op: seen for op, seen in in_fork(verdicts, [], 1).items() if seen[0] != "died"}
    constants = [constant for constant in all_constants() if any(word in constant for word in words)]
    reached = [c for c in constants if any(reaches(names, c) for _, names in usual.values())]
    print(f"{len(usual)} ops reach {len(reached)} of {len(constants)} constants.")
    print("Not reached:", *(c for c in constants if c not in reached), flush=True)
    for group in (reached[start::GROUPS] for start in range(GROUPS)):
        ops = {op: seen for op, seen in usual.items() if any(reaches(seen[1], c) for c in group)}
        for factor in (0.5, 2):
            for cause, changed in causes(group, factor, ops):
                print(
                    f"{' and '.join(cause)} x {factor} changes {len(changed)}:",
                    *changed[:FOLLOWED],
                    sep="\n  ",
                )
            print(f"Tried {len(group)} constants x {factor}.", flush=True)


if __name__ == "__main__":
    main()

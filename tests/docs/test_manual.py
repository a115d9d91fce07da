"""Finds the specs, commands and links in every page, and tries them.

A spec is a `yaml` block with `ops:`. A command is a line of an `sh` block, a `$ ` line of a `console` block,
or a workflow's `run:`. gradcheck-doctor runs for real, up to where it would start workers. A file that a page
makes up gets a stand-in, but one under a folder of the repository must exist.
"""

import re
import shlex
from pathlib import Path

import pytest
import typer
import yaml
from typer.testing import CliRunner

from gradcheck_cli import session
from gradcheck_cli.cli import app
from gradcheck_cli.report import json_format
from gradcheck_cli.report.document import Report
from gradcheck_cli.spec import Overrides, load_specs
from tests.docs.pages import FENCE, PAGES, ROOT, blocks_of
from tests.report.samples import result, run_of

FOLDERS = ("benchmarks", "configs", "docs", "examples", "kernels", "scripts", "tests", ".ci")
COMMANDS = typer.main.get_command(app).commands
LOG = "RuntimeError: Jacobian mismatch for output 0 with respect to input 0,\n"


def blocks(*languages):
    return [(page, body) for page in PAGES for body in blocks_of(page, *languages)]


def shell_lines():
    for page, body in blocks("sh", "bash", "shell"):
        yield from ((page, line) for line in body.replace("\\\n", " ").splitlines())
    for page, body in blocks("console"):
        yield from ((page, line) for line in re.findall(r"^\$ (.*)", body.replace("\\\n", " "), re.MULTILINE))
    for page, body in blocks("yaml"):
        jobs = yaml.safe_load(body)["jobs"].values() if re.search("^jobs:", body, re.MULTILINE) else ()
        for step in (step for job in jobs for step in job["steps"]):
            yield from (
                (page, line) for line in re.sub(r"\$\{\{.*?\}\}", "1", step.get("run", "")).splitlines()
            )


def simple_commands():
    """Each line cut at pipes and the like, without its redirections."""
    for page, line in shell_lines():
        for part in re.split(r" (?:\||&&|\|\|) |; ", line.partition(" # ")[0]):
            if words := shlex.split(re.sub(r" \d?[<>]+ ?\S+", "", part), comments=True):
                yield pytest.param(words, id=f"{page}: {' '.join(words)}")


def is_ours(word):
    return "/" in word and word.removeprefix("./").partition("/")[0] in FOLDERS


@pytest.fixture(autouse=True)
def checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("benchmarks", "configs", "examples"):
        Path(folder).symlink_to(ROOT / folder)


def make_up(word, words):
    if is_ours(word) or not (match := re.fullmatch(r"([\w./*-]+\.(\w+))(?::(\w+).*)?", word)):
        return
    names = [words[at + 1] for at, flag in enumerate(words) if flag == "--only"] or ["op"]
    ops = [{"name": name, "target": "torch.sin", "inputs": [{"shape": [1]}]} for name in names]
    contents = {
        "yaml": yaml.safe_dump({"ops": ops}),
        "json": json_format.render(Report(run_of(result(name=word)))),
        "py": f"def {match[3] or 'op'}(x): ...\n",
    }
    Path(match[1]).parent.mkdir(parents=True, exist_ok=True)
    Path(match[1]).write_text(contents.get(match[2], LOG))


def run_doctor(arguments, monkeypatch):
    name, *words = arguments
    if name in ("watch", "scan"):  # they have no cheap run, and their own tests make the real one
        COMMANDS[name].make_context(name, words)
        return
    for before, word in zip(arguments, words, strict=False):
        if not before.startswith("--"):
            make_up(word, words)
    monkeypatch.setattr(
        session, "run_plans", lambda plans, **_: run_of(*(result(name=p.name) for p in plans))
    )
    outcome = CliRunner().invoke(app, arguments, input=LOG, catch_exceptions=False)
    assert outcome.exit_code == 0, outcome.stderr


@pytest.mark.parametrize("words", list(simple_commands()))
def test_a_command_works(words, monkeypatch, pytestconfig):
    assert [word for word in words if is_ours(word) and not list(ROOT.glob(word.partition(":")[0]))] == []
    for at, word in enumerate(words):
        if (Path(word).name == "gradcheck-doctor" and all("=" in before for before in words[:at])) or (
            word == "gradcheck_cli" and words[at - 1] == "-m"
        ):
            run_doctor(words[at + 1 :], monkeypatch)
        elif word.startswith("--gradcheck-doctor"):
            pytestconfig.getoption(word)
        elif extras := re.search(r"(?:^\.|gradcheck-doctor)\[([\w,]+)\]", word):
            project = (ROOT / "pyproject.toml").read_text(encoding="utf-8")
            assert all(f"\n{extra} = [" in project for extra in extras[1].split(","))


SPECS = [(page, body) for page, body in blocks("yaml") if re.search("^ops:", body, re.MULTILINE)]


@pytest.mark.parametrize("text", [body for _, body in SPECS], ids=[page for page, _ in SPECS])
def test_a_spec_loads(text):
    for word in re.findall(r"[\w./-]+\.py(?=:)", text):
        make_up(word, [])
    Path("spec.yaml").write_text(text)
    assert load_specs([Path("spec.yaml")], Overrides())


@pytest.mark.parametrize("page", PAGES)
def test_commands_in_running_text_exist(page):
    for name, rest in re.findall(r"`gradcheck-doctor ([a-z]+)([^`]*)`", FENCE.sub("", PAGES[page])):
        known = {"--help", *(flag for param in COMMANDS[name].params for flag in param.opts)}
        assert set(re.findall(r"--[a-z-]+", rest)) <= known


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCE.sub("", PAGES[page]))
    for file, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose):
        target = (ROOT / page).parent / file if file else ROOT / page
        assert target.exists(), f"{page} links to {file}"
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]

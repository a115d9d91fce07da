import json
import subprocess
import sys
from pathlib import Path

import pytest
import typer

from gradcheck_cli import cli
from gradcheck_cli.plans.bundled_kernels import KERNELS
from gradcheck_cli.spec import Overrides, load_specs
from gradcheck_cli.version import __version__
from tests.docs.pages import PAGES


@pytest.mark.parametrize(
    "arguments", [["--help"], ["--version"], ["run", "--help"], ["explain", "-"]], ids=" ".join
)
def test_light_commands_import_nothing_heavy(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "gradcheck_cli", *arguments]
    done = subprocess.run(command, input="no failure here", capture_output=True, text=True)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert done.returncode == (3 if "explain" in arguments else 0)
    assert "typer" in imported
    assert not imported & {"torch", "numpy", "gradcheck_cli.spec", "gradcheck_cli.session"}
    # Recent releases of Typer load pydantic themselves, once they parse a subcommand.
    assert "pydantic" not in imported or not arguments[0].startswith(("--", "explain"))


def test_version(doctor):
    assert doctor("--version").stdout == f"gradcheck-doctor {__version__}\n"


def test_kernels_lists_every_parameter_and_fault(doctor):
    text = doctor("kernels").stdout
    assert all(
        name in text for kernel in KERNELS.values() for name in (kernel.name, *kernel.params, *kernel.faults)
    )


def test_schema_is_json(doctor):
    assert "ops" in json.loads(doctor("schema").stdout)["properties"]


def test_init_writes_a_valid_spec_and_never_overwrites(doctor):
    Path("ops.py").write_text("def warp(image, flow):\n    return image * flow\n")
    assert doctor("init", "ops.py:warp").exit_code == 0
    assert [plan.name for plan in load_specs([Path("gradcheck.yaml")], Overrides())] == ["warp"]
    Path("gradcheck.yaml").write_text("mine")
    assert doctor("init", "ops.py:warp").exit_code == 2
    assert Path("gradcheck.yaml").read_text() == "mine"


def test_init_refuses_a_bad_target_and_writes_nothing(doctor):
    outcome = doctor("init", "no target")
    assert outcome.exit_code == 2
    assert "no target" in outcome.stderr
    assert not list(Path().iterdir())


def test_our_own_failure_does_not_accuse_an_op(monkeypatch, capsys):
    monkeypatch.setattr(cli, "app", lambda **_: 1 / 0)
    with pytest.raises(SystemExit) as stop:
        cli.main()
    assert stop.value.code == 3
    assert "ZeroDivisionError" in capsys.readouterr().err


def test_every_command_and_flag_is_documented():
    manual = PAGES["docs/commands.md"]
    for name, command in typer.main.get_command(cli.app).commands.items():
        assert f"gradcheck-doctor {name}" in manual
        assert all(flag in manual for param in command.params for flag in param.opts if flag.startswith("--"))


def test_what_follows_a_watched_script_is_the_scripts_own():
    watch = typer.main.get_command(cli.app).commands["watch"]
    parsed = watch.make_context("watch", ["--jobs", "1", "test.py", "--jobs", "2"]).params
    assert (parsed["jobs"], list(parsed["arguments"])) == (1, ["--jobs", "2"])

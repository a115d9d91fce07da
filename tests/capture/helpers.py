import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from tests.docs.pages import blocks_of

PROJECT = Path(__file__).with_name("project")
MANUAL = "docs/no-spec.md"
COMMANDS = {"gradcheck-doctor": "gradcheck_cli", "pytest": "pytest"}


def transcript(program):
    """The manual's command for this program, and the lines that it says are printed."""
    shown = next(text for text in blocks_of(MANUAL, "console") if text.startswith(f"$ {program}"))
    command, *lines = shown.splitlines()
    return command.split()[1:], lines


def make_project(folder):
    """The sample ops, their compiled library and the manual's files."""
    shutil.copytree(PROJECT, folder, dirs_exist_ok=True)
    include = sysconfig.get_path("include")
    subprocess.run(
        ["cc", "-shared", "-fPIC", f"-I{include}", "square.c", "-osquare.so"], cwd=folder, check=True
    )
    for text in blocks_of(MANUAL, "python"):
        if name := re.match(r"# (\w+\.py)\n", text):
            (folder / name[1]).write_text(text)
    return folder


def start(folder, program, *arguments):
    command = [sys.executable, "-m", COMMANDS[program], *arguments]
    return subprocess.Popen(
        command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.PIPE, encoding="utf-8"
    )


def finish(process):
    stdout, stderr = process.communicate(timeout=600)
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def is_isolated(result):
    return not any("could not be sent to a worker" in note for note in result.notes)

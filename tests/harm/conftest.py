import json
import os
import subprocess
import sys
import textwrap

import pytest

from tests.processes import processes_in


class Project:
    """A folder of the user's, with a temporary folder of its own."""

    def __init__(self, path):
        self.path, self.temporary = path / "project", path / "temporary"
        self.path.mkdir()
        self.temporary.mkdir()

    def write(self, name, text):
        (self.path / name).write_text(textwrap.dedent(text))

    def read(self, name):
        return (self.path / name).read_text()

    def start(self, *words, module="gradcheck_cli", under=()):
        variables = {k: v for k, v in os.environ.items() if not k.startswith(("PYTEST_", "GITHUB_"))}
        return subprocess.Popen(
            [*under, sys.executable, "-m", module, *words],
            cwd=self.path,
            env=variables | {"TMPDIR": str(self.temporary)},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def finish(self, process):
        stdout, stderr = process.communicate(timeout=300)
        return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)

    def run(self, *words, **options):
        return self.finish(self.start(*words, **options))

    def ops(self):
        return json.loads(self.read("report.json"))["ops"]

    def leftovers(self):
        folders = [
            path.name for path in self.temporary.iterdir() if not path.name.startswith("torchinductor")
        ]
        return [*processes_in(self.path), *folders]


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)

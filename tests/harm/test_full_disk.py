"""A full temporary folder gives a clear error and the verdicts reached so far."""

import errno
import subprocess
from pathlib import Path

import pytest

from gradcheck_cli.isolation.pulse import Pulse
from gradcheck_cli.supervision.folder import Folder

FILLS = """
    import contextlib, os, torch

    def fill():
        with contextlib.suppress(OSError), open(os.environ["TMPDIR"] + "/big", "ab", 0) as file:
            while True:
                file.write(bytes(2**12))

    def op(x):
        fill()
        print("x" * 2**14)
        return x.sin()

    if __name__ == "__main__":
        x = torch.ones(2, dtype=torch.float64, requires_grad=True)
        fill()
        torch.autograd.gradcheck(torch.sin, x)
        x.sum().backward()
"""
SPEC = """
    defaults: {repeats: 1, device: cpu, inputs: [{shape: [2]}]}
    ops: [{name: first, target: 'torch:sin'}, {name: second, target: 'fills.py:op'}]
"""
SMALL_DISK = ["unshare", "-Urm", "sh", "-c", 'mount -t tmpfs -o size=2m none "$TMPDIR" && exec "$@"', "sh"]


@pytest.mark.parametrize(
    ("words", "verdicts"),
    [
        ("run --jobs=1 spec.yaml", ["pass", "inconclusive"]),
        ("watch fills.py", ["inconclusive"]),
        ("scan fills.py", ["inconclusive"]),
    ],
)
def test_a_full_disk_is_named(project, words, verdicts):
    if subprocess.run(["sh", "-c", "unshare -Urm mount -t tmpfs none /mnt"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace for a small disk")
    project.write("fills.py", FILLS)
    project.write("spec.yaml", SPEC)
    command, *rest = words.split()
    done = project.run(command, "--json=report.json", *rest, under=SMALL_DISK)
    assert done.returncode == 3 and f"error: the temporary folder {project.temporary} is full" in done.stderr
    assert [op["verdict"] for op in project.ops()] == verdicts


def test_a_pulse_maps_no_hole(tmp_path):
    Pulse(tmp_path / "pulse")
    assert (tmp_path / "pulse").stat().st_blocks


def test_the_users_code_never_sees_our_failure_to_write(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "")

    folder = Folder.create(tmp_path)
    monkeypatch.setattr(Path, "write_bytes", full)
    assert not folder.ran_out_of_room
    folder.write(1, "record", None)
    assert folder.ran_out_of_room

"""The parsers. sanitizer/ holds the output of compute-sanitizer 2025.3.1 on an H100, with shorter paths."""

from pathlib import Path

import pytest

from gradcheck_cli.checks.memory.data import RunSetup, Setup
from gradcheck_cli.isolation.messages import Assignment, Point
from gradcheck_cli.native.faults import read_native_fault
from gradcheck_cli.native.sanitizer import (
    first_report,
    with_kernel_line,
    with_sanitizer_output,
)
from gradcheck_cli.plans.plan import OpSource
from gradcheck_cli.results.model import Finding

CAPTURES = Path(__file__).with_name("sanitizer")
STRAY = Finding("memory", "out-of-bounds", True, "Forward reaches past the end of the output.")


def capture(name):
    return (CAPTURES / f"{name}.txt").read_text()


@pytest.mark.parametrize(
    ("name", "access", "size", "kernel", "location", "thread", "misaligned"),
    [
        ("read", "read", 8, "difference_kernel", "device.cu:19", "(0,0,0)", False),
        ("write", "write", 8, "square_kernel", "device.cu:11", "(7,0,0)", False),
        ("misaligned", "read", 16, "triple_rows_kernel", "device.cu:34", "(1,0,0)", True),
        ("triton", "read", 8, "_cube", "triton_ops.py:12", "(71,0,0)", False),
    ],
)
def test_captured_errors(name, access, size, kernel, location, thread, misaligned):
    found = with_sanitizer_output(STRAY, capture(name))
    assert found.location == f"/project/{location}"
    kind = "a misaligned" if misaligned else "an invalid"
    said = f"{kind} {size}-byte {access} of global memory in {kernel} at {found.location}, by thread {thread}"
    assert said in found.evidence[0]


@pytest.mark.parametrize(
    ("frame", "location"),
    [
        ("0x1d0 in /my ops/a.cu:11:ns::square(float *)", "/my ops/a.cu:11"),
        ("ns::square(float *)+0x1d0 in /my ops/a.cu:11", "/my ops/a.cu:11"),
        ("0x1d0 in ns::square(float *)", None),
        ("ns::square(float *)+0x1d0", None),
    ],
)
def test_older_releases_and_builds_without_line_info(frame, location):
    lines = capture("write").splitlines(keepends=True)
    lines[2] = f"=========     at {frame}\n"
    found = with_sanitizer_output(STRAY, "".join(lines))
    assert found.location == location
    assert f"in ns::square{f' at {location}' if location else ''}, by" in found.evidence[0]


@pytest.mark.parametrize(
    ("name", "reason"), [("clean", "no invalid access"), ("exception", "returned an error")]
)
def test_no_error_leaves_the_finding_standing(name, reason):
    found = with_sanitizer_output(STRAY, capture(name))
    assert (found.summary, found.location) == (STRAY.summary, None)
    assert reason in found.evidence[-1]


def test_the_verb_is_taken_only_from_an_access_on_the_same_side():
    assert "writes past the end" in with_sanitizer_output(STRAY, capture("write")).summary
    assert with_sanitizer_output(STRAY, capture("read")).summary == STRAY.summary


def test_reading_stops_after_the_first_error_and_skips_what_the_op_prints():
    lines = capture("write").splitlines(keepends=True)
    stream = iter([*lines[:2], "step 1\n", *lines[2:]])
    assert first_report(stream) == "".join(lines[:7])
    assert list(stream) == lines[7:]


def test_the_sanitizer_runs_with_what_makes_it_see(tmp_path, monkeypatch):
    program = tmp_path / "compute-sanitizer"
    program.write_text(
        "#!/bin/sh\n"
        '[ "$PYTORCH_NO_CUDA_MEMORY_CACHING $1" = "1 --padding=4096" ] || exit\n'
        f"cat '{CAPTURES}/write.txt'\n"
        "sleep 600\n"
    )
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    request = RunSetup(Point(1, "float64", 0), Setup(side=None))
    assert (
        with_kernel_line(STRAY, Assignment(OpSource(), "cuda"), request, 1).location
        == "/project/device.cu:11"
    )


@pytest.mark.parametrize(
    ("instruction", "misaligned"),
    [
        ("660f2807", True),  # movapd
        ("66410f5807", True),  # addpd
        ("c5fd2807", True),  # vmovapd ymm
        ("c4c17c2900", True),  # vmovaps ymm, through r8
        ("62f1fd482807", True),  # vmovapd zmm
        ("f20f1007", False),  # movsd
        ("f30f6f07", False),  # movdqu
        ("c5fe6f07", False),  # vmovdqu
        ("488b07", False),  # mov
    ],
)
def test_only_an_aligned_instruction_makes_a_protection_fault_a_misalignment(instruction, misaligned):
    assert read_native_fault(f"gradcheck-doctor fault -  {instruction:0<16}\n").misaligned == misaligned


def test_native_frames_are_those_of_the_users_library():
    fault = read_native_fault(
        "gradcheck-doctor fault write 7f00 0000000000000000\n"
        "gradcheck-doctor frame 1a - /lib/libc.so.6\n"
        "gradcheck-doctor frame 2b scale /my ops/libconv.so\n"
        "gradcheck-doctor frame 3c - /lib/libffi.so.8\n"
        "gradcheck-doctor frame 4d - /lib/other.so\n"
    )
    assert (fault.verb, fault.address) == ("writes", 0x7F00)
    assert [(frame.library, frame.symbol) for frame in fault.frames] == [("/my ops/libconv.so", "scale")]

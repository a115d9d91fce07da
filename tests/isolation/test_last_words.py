"""What a finding quotes of a worker that an uncaught C++ exception ended."""

import pytest

from gradcheck_cli.checks.failures import diagnose_failure
from gradcheck_cli.isolation.messages import Failure, Point
from gradcheck_cli.isolation.process import last_words


@pytest.mark.parametrize("frames", [0, 155, 165, 5000])
def test_an_uncaught_exception_is_quoted_however_long_its_trace(tmp_path, frames):
    log = tmp_path / "output"
    log.write_text(
        "chatter\n" * 5000
        + "terminate called after throwing an instance of 'c10::Error'\n  what():  index 7 is too large\n"
        + "Exception raised from gather at op.cpp:12 (most recent call first):\n"
        + f"frame #0: {'x' * 89}\n" * frames
        + "Fatal Python error: Aborted\n"
    )
    output = last_words(log).decode()
    failure = Failure("signal", "forward", "SIGABRT (Aborted)", "SIGABRT", output=output)
    assert diagnose_failure(failure, Point(1, "float64", 0)).evidence[1:] == [
        "A C++ exception was not caught. Its what(): index 7 is too large",
        "Exception raised from gather at op.cpp:12",
    ]
    assert len(output) < 20_000 and output.endswith("Aborted\n")

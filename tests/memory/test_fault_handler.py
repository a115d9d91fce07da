import signal
import subprocess
import sys

import pytest

from gradcheck_cli.build.host import build_library
from gradcheck_cli.native import stack
from gradcheck_cli.native.faults import read_native_fault

# The handler that was there before lies at a bad address, so handing over to it faults again.
SCRIPT = """
import ctypes, resource, sys
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
libc, number = ctypes.CDLL(None), int(sys.argv[2])
libc.signal(number, ctypes.c_void_p(8))
ctypes.CDLL(sys.argv[1]).report_faults()
getattr(libc, "raise")(number)
"""


@pytest.mark.parametrize("number", [signal.SIGABRT, signal.SIGBUS])
def test_a_second_fault_during_the_report_ends_the_process_with_the_first_signal(number):
    library = build_library(stack._FAULT_HANDLER, ["-ldl"])
    command = [sys.executable, "-c", SCRIPT, str(library), str(int(number))]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=30)
    assert ended.returncode == -number
    assert read_native_fault(ended.stderr) is not None

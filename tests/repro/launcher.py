"""Runs each script in a fork of one process, since importing torch anew would cost seconds for each.

gradcheck_cli cannot be imported in them. An argument NAME=VALUE sets a variable for the scripts after it.
Prints {script: [[exit code, output], ...]} as JSON.
"""

import json
import os
import resource
import runpy
import sys
import tempfile
import traceback
from pathlib import Path

import torch._dynamo  # noqa: F401  (dispatch modes import it)


def start(script, log):
    """The exit code of `python script`."""
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    os.dup2(log.fileno(), 1)
    os.dup2(log.fileno(), 2)
    sys.argv, sys.path[0] = [script], str(Path(script).parent)
    code = 0
    try:
        runpy.run_path(script, run_name="__main__")
    except SystemExit as stop:
        code = stop.code or 0
        if isinstance(code, str):
            print(code)
            code = 1
    except BaseException:
        traceback.print_exc()
        code = 1
    sys.stdout.flush()
    os._exit(code)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    sys.modules["gradcheck_cli"] = None
    results = {}
    for argument in sys.argv[1:]:
        if not argument.endswith(".py"):
            os.environ.update([argument.split("=")])
            continue
        with tempfile.TemporaryFile("w+") as log:
            code = start(argument, log)
            log.seek(0)
            results.setdefault(argument, []).append((code, log.read()))
    print(json.dumps(results))

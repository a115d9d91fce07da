"""Python imports this as it starts, in the user's script and in each process that the script launches."""

import importlib
import importlib.util
import os
import sys
from pathlib import Path


def _start() -> None:
    here = Path(__file__).parent
    sys.path[:] = [entry for entry in sys.path if entry != str(here)]
    prefix, _, task_file = os.environ.get("GRADCHECK_DOCTOR_TASK", "").partition("\n")
    # The script may launch another installation's Python, which has neither this package nor this torch.
    if prefix == sys.prefix:
        if importlib.util.find_spec("gradcheck_cli") is None:
            sys.path.append(str(here.parents[2]))
        importlib.import_module("gradcheck_cli.supervision.resident").start(task_file)
    this = sys.modules.pop(__name__)
    if importlib.util.find_spec(__name__):
        importlib.import_module(__name__)  # the user's own, which this one hid
    sys.modules.setdefault(__name__, this)


_start()

"""The rows and the heading of a speed benchmark's table."""

import platform
import re
from pathlib import Path


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def label(op):
    return "/".join(filter(None, (op["verdict"], op["cause"])))


def processor():
    cpuinfo = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return named[1] if named else platform.machine()

"""The program's entry. Workers need torch, so its import starts before the command line has loaded."""

from __future__ import annotations

import sys
from contextlib import ExitStack, closing, suppress


def main() -> None:
    with ExitStack() as stack:
        nursery = None
        if sys.argv[1:2] in (["run"], ["demo"]) and {"-h", "--help"}.isdisjoint(sys.argv):
            from gradcheck_cli.isolation.nursery import Nursery

            with suppress(OSError):  # the command then tries again, and reports it
                nursery = stack.enter_context(closing(Nursery()))
        from gradcheck_cli import cli

        cli.main(nursery)


if __name__ == "__main__":
    main()

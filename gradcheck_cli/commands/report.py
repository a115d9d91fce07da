"""gradcheck-doctor report"""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from gradcheck_cli.commands.errors import refuse
from gradcheck_cli.commands.options import ReportOptions, with_option_groups


@with_option_groups
def report(
    paths: Annotated[list[Path], typer.Argument(metavar="REPORT...", help="Files that --json wrote.")],
    reporting: ReportOptions,
) -> None:
    """Show saved JSON reports again, merged or in another format.

    Nothing is run again. Exit codes are as for run.
    """
    from gradcheck_cli.commands.publishing import Publisher
    from gradcheck_cli.report.json_format import UnreadableReport, read
    from gradcheck_cli.report.merge import merge, obstacles

    publisher = Publisher(reporting, inputs=paths)
    files, problems = [], []
    for path in paths:
        try:
            files.append((path, read(path)))
        except UnreadableReport as error:
            problems.append(str(error))
    if problems := problems or obstacles(files):
        refuse(*problems)
    publisher.publish_and_exit(merge([report for _, report in files]))

"""Takes each op through the checks, and owns their order and concurrency. It runs no op itself."""

from gradcheck_cli.session.runner import Progress, Session, run_plans

__all__ = ["Progress", "Session", "run_plans"]

"""What a run returns: its findings, their meanings, the verdict, and the exit code."""

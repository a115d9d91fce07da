"""The other ways in which torch calls an op, each held to eager reverse mode."""

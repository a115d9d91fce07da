"""Whether the op overwrites its arguments, or allows one backward only."""

"""Traces a fault in native code to its function and line, on the CPU and on a GPU."""

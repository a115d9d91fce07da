"""Finds stray accesses and unwritten memory, with no rebuild of the op."""

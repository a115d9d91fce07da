"""Judges tests that run a kernel and a plain version of it, and compare the two, from their tape."""

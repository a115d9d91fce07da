"""Reads the failures of tests that compare a kernel with a reference, where no finite difference is taken.

`tally` reads one assertion and `shares` weighs it. `figures` reads the errors that a test prints for each
tensor and `siblings` weighs those. `bounds` does both for a bare `assert error < bound`, and `subject`
tells a gradient from an output.
"""

"""Diagnoses the gradient checks that the user's own code makes: gradcheck calls, and kernel tests.

The files here import no torch. `watch/` and `plugin/` are the two ways in, `live/` runs beside the user's
function, and `kernel_tests/` judges tests that compare a kernel with a plain version.
"""

"""How a fix's tolerances are tried out."""

# Relative errors that are put into a gradient, to see which a fix still catches.
PLANTED_ERRORS = (1e-4, 2e-4, 5e-4, 1e-3, 2e-3, 5e-3, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5)

"""Holds outputs and gradients to the reference's, within error bars that rounding the reference gives."""

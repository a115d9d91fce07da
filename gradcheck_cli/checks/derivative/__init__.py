"""Proves the gradient wrong, or confirms it."""

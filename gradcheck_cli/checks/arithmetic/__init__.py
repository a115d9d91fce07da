"""Finds what the op really computes in, and more precise versions of it."""

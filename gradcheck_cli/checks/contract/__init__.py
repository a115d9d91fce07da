"""Holds the op to autograd's rules."""

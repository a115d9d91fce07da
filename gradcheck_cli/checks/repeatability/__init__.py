"""Tells reordering, randomness, races and state apart."""

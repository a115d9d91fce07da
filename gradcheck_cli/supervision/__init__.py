"""Runs a user's script once, hears back from its processes, and stops it without losing what it wrote."""

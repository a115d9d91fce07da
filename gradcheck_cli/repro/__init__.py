"""Writes a finding as a script that runs without this package. Nothing here runs the op."""

"""Finds the faulty op in a training step. `live` runs inside the script, and the rest beside it."""

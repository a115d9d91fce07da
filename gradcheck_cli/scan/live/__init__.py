"""The part of a scan that runs inside the script's processes.

The invariant: until the script has stopped training, no code of the user's runs on our behalf, and no number
that it can see changes.
"""

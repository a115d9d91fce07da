"""Runs a user's script once, hears back from its processes, and stops it without losing what it wrote.

The command holds a `Running`, which starts the keeper, the script's parent. Each Python process of the script
gets a `Resident`. They talk through a `Folder`.
"""

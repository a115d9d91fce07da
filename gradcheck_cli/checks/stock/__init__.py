"""The user's own test: what it says, why it fails, and how to fix it."""

"""First contact: whether the op runs at all, and how large it is."""

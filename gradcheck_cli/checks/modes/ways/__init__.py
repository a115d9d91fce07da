"""For each mode, the ways to call an op in it. The probe runs them, and scripts copy them as source."""

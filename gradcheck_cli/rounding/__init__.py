"""The floating-point formats, and the rules about what their rounding explains."""

"""Lists the sizes, values and configs at which kernels break. `session/exploration.py` tries them."""

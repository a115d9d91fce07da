"""Asks whether the gradient that the optimizer gets is the derivative of the step's losses.

A few steps are recorded as they run, and replayed once the script has stopped. Three links make the proof:

1. The script's gradient is what autograd gives on a faithful replay, for every parameter and entry.
2. In a wider dtype, each custom call's backward is the derivative of its forward as the parameters move.
3. The whole gradient is the slope of the losses, summed over the ranks.
"""

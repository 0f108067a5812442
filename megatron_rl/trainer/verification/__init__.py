"""A plain float64 reference, and the command that holds a layout to it."""

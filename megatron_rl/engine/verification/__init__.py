"""Checking the trainer's gradient against a float64 reference, for `verify` and the preflight."""

"""A plain float64 reference, and the comparison that `verify` and the preflight check share."""

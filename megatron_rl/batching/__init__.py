"""Groups in, micro-batches out: validate, filter, take advantages, pack into trees, balance."""

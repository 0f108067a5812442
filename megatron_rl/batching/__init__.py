"""Turn groups of samples into balanced micro-batches: filters, advantages and prefix trees."""

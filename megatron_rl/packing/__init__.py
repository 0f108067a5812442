"""Prefix trees, and their division among micro-batches and ranks. Needs only numpy."""

"""Advantages, corrections and losses: pure functions that know nothing of ranks."""

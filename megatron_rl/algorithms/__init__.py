"""Advantages, off-policy corrections and losses, independent of any parallel layout."""

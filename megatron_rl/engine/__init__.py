"""The training engine. It runs on every rank, and knows nothing about where data comes from."""

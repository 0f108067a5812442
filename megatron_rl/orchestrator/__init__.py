"""The training loop and its data. This runs on rank 0, and makes no collective calls."""

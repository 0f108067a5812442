"""The training loop, a run's set-up, and a step's passes. Start at `loop.py`."""

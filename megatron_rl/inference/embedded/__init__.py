"""The engine that runs within the trainer's own ranks."""

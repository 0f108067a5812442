"""Samples and trajectories, chat messages, the validation of rollouts, and file readers."""

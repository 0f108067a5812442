"""Samples, trajectories and groups; prompts and their rendering; the formats of files."""

"""The data that a run trains on: prompts, rollout files, SFT examples and preference pairs."""

"""The data that a run trains on: prompts, rollout files and SFT examples."""

"""Weights on disk: Hugging Face folders, Megatron checkpoints, and conversion."""

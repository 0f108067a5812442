"""Turns the policy's shards into Hugging Face's tensors and files, on many ranks at once."""

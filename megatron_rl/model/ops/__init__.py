"""Attention, recurrence and norms on prefix trees, in plain torch without Megatron."""

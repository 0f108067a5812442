"""A model as Megatron spreads it over the ranks."""

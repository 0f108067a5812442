"""A whole model on Megatron's ranks: its config, its pipeline stages and its passes."""

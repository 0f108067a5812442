"""Rank 0's side of `megatron_rl.Trainer`, where the user's own loop calls the engine."""

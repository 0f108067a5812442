"""The parts of `megatron-rl plan`: the search of layouts, and the sizes of samplers and hosts."""

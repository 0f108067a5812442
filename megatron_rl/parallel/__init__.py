"""Process groups, the computations that span several ranks, and running Megatron on CPUs."""

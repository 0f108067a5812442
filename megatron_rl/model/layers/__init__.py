"""The transformer layer and its parts, as torch modules that use Megatron's parallelism."""

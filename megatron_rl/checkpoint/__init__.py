"""Read and write weights: Hugging Face folders, Megatron checkpoints and LoRA adapters."""

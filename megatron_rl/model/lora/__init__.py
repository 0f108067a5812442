"""LoRA adapters: which matrices get one, and the layers that apply it."""

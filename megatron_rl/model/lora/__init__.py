"""LoRA: which matrices get an adapter, and the modules that apply its factors."""

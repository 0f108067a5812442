"""vLLM and SGLang servers as one engine."""

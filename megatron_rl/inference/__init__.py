"""Samplers, which generate responses: on the training ranks, or on vLLM or SGLang servers."""

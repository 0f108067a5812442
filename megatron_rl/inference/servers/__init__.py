"""Sampling from vLLM and SGLang servers, and sending them the trainer's weights."""

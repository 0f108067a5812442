"""Hugging Face models, rebuilt as Megatron models that train on prefix trees.

A prefix tree is a micro-batch in which samples that begin with the same tokens share those
positions. `docs/model-code.md` is the guide to this package.
"""

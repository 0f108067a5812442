"""Hugging Face models as Megatron models that train on prefix trees."""

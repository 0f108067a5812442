"""The transformer layer and its parts, in torch and with Transformer Engine."""

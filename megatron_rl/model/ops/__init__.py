"""Plain torch functions on prefix trees, which need no Megatron."""

"""Tool calls: how each model family writes them, and how a chat template is given tools."""

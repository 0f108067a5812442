"""Process groups, messages and commands between ranks, and the loss on sharded logits."""

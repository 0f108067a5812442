"""The public Python interface: `train`, and the loss and loader for your own training loop."""

"""The loss and the loader, for a training loop that a user already has."""

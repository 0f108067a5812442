"""Find a response's final answer and compare it with the reference, for the built-in rewards."""

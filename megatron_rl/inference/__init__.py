"""Engines, which turn a request into a completion, and the way of new weights to them."""

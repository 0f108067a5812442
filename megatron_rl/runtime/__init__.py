"""Errors, processes, event loops and deadlines. Nothing here knows about models."""

"""Episodes with TRL's `tools` and `environment_factory`."""

"""What the loader rank does: sample or read, score, filter and plan."""

"""Where groups come from: episodes, environments and rewards, or files."""

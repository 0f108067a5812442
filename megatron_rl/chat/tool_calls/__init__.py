"""Parse each model family's tool calls, and make any chat template show tools and results."""

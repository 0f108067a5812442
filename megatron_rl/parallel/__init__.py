"""Process groups, and what the ranks compute together."""

"""Chat templates, tokenizing, and the parsing of tool calls."""

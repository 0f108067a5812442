"""How the built-in rewards find a response's final answer and compare it with the right one."""

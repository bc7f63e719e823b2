"""The search over segments and time at once."""

"""How wrong each model is, and whether a difference is real."""

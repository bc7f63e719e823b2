"""Reduces rows to the cells of a saved state."""

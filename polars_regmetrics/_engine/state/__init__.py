"""Computed aggregates, and the interface through which analysis requests them."""

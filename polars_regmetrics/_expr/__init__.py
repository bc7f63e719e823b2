"""A metric as one native expression."""

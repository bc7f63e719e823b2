"""Segments of the data: their metrics, and the search for those where a model fails."""

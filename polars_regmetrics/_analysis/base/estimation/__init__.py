"""Requests the sums that a variance needs, and passes them to `_inference`."""

"""Immutable descriptions of the aggregates to compute, and of the scans that compute them."""

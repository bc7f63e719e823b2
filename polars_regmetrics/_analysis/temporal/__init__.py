"""Metrics over time, and their changes."""

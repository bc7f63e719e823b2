"""The analyses: each turns aggregates from a provider into a result table."""

"""Standard errors, intervals and tests, computed from aggregates."""

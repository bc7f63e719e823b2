"""From requests to aggregates: bins, plans, states, their execution and its backends."""

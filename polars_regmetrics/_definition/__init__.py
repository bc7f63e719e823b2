"""How a metric is defined, traced and evaluated as a Polars expression."""

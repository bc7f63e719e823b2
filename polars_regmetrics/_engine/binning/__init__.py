"""How values are cut into bins, buckets and time blocks. Nothing here reads rows."""

"""Runs plans on rows: in this process, or on Dask workers."""

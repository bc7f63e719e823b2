"""Vega-Lite specifications of result tables, for the page and as Altair charts."""

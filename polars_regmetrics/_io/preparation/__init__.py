"""Turns long tables, samples and backtests into one wide table, which every analysis can read."""

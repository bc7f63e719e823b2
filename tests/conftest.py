import logging

import polars as pl
import pytest

from polars_regmetrics._engine.backends import polars_engine
from polars_regmetrics._engine.backends.llvm import batches
from polars_regmetrics._engine.execution import cache, order_statistics
from tests.helpers import get_shared_path


@pytest.fixture(scope="session")
def all_flights():
    return pl.read_parquet(get_shared_path("data/flights_predictions.parquet"))


@pytest.fixture(scope="session")
def flights(all_flights):
    return all_flights.filter(split="test")


@pytest.fixture
def large_input_routes(monkeypatch, caplog):
    """Force the compiled backend, small batches and radix selection, and log each route."""
    monkeypatch.setattr(polars_engine, "_MIN_STREAMING_ROWS", 0)
    monkeypatch.setenv("REGMETRICS_BACKEND", "llvm")
    monkeypatch.setattr(batches, "MIN_LARGE_ROW_COUNT", 1)
    monkeypatch.setattr(batches, "BATCH_ROW_COUNT", 128)
    monkeypatch.setattr(cache, "_MAX_CACHED_BYTES", 0)
    for limit in ("_MAX_SORTED_ROWS", "_MAX_SELECTED_ROWS"):
        monkeypatch.setattr(order_statistics, limit, 8)
    for limit in ("_MAX_SORTED_ROWS_PER_GROUP", "_MAX_STREAMED_ROWS_PER_GROUP"):
        monkeypatch.setattr(order_statistics, limit, 0)
    caplog.set_level(logging.DEBUG, "polars_regmetrics")
    return caplog

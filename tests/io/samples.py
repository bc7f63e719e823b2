"""A small table of predictions that the tests of the file readers share."""

import datetime as dt
from functools import cache

import numpy as np
import polars as pl
import pytest

import polars_regmetrics as prm

for_each_size = pytest.mark.parametrize("row_count", [200, 6000], ids=["full scan", "sampled"])


def build_table(row_count):
    rng = np.random.default_rng(0)
    offsets = [dt.timedelta(index * 90 // row_count) for index in range(row_count)]
    return pl.DataFrame(
        {
            "day": [dt.date(2024, 1, 1) + offset for offset in offsets],
            "zip": rng.choice(["01234", "90210", "00501"], row_count),
            "region": rng.choice(["NA", "Zürich"], row_count),
            "y": rng.normal(0, 900, row_count).round(2),
            "p": rng.normal(0, 900, row_count).round(2),
        }
    ).with_columns(y=pl.when(pl.int_range(row_count) < row_count - 1).then("y"))


def create_audit(data, **options):
    return prm.audit(data, actual="y", predicted="p", **options)


def evaluate_groups(data, **options):
    """Return a result that depends on every column of `build_table`."""
    return create_audit(data, **options).evaluate(["zip", "region"], ci=0.95)


@cache
def compute_expected(row_count):
    """Return `evaluate_groups` of the table in memory."""
    return evaluate_groups(build_table(row_count))


def write_file(directory, text, name="data.csv"):
    (path := directory / name).write_bytes(text.encode())
    return path

"""Seeded inputs: actuals `y`, predictions `p` and `q`, weights `w` and group keys `g`."""

import datetime as dt
from pathlib import Path

import numpy as np
import polars as pl

FLIGHTS_PATH = Path(__file__).parents[2] / "shared" / "data" / "flights_predictions.parquet"
FLIGHTS_SEGMENT_COLUMNS = ["carrier", "origin", "dest", "hour", "distance", "dep_delay"]
_AUDIT_CARDINALITIES = {"a": 3, "b": 8, "c": 16, "d": 50}
AUDIT_SEGMENT_COLUMNS = [*_AUDIT_CARDINALITIES, "hour", "w"]
_SEARCH_CARDINALITIES = dict(zip("abcdefhi", [3, 5, 8, 10, 12, 16, 24, 50], strict=True))
SEARCH_COLUMNS = list(_SEARCH_CARDINALITIES)


def sample_ar1(rng, shape, autocorrelation):
    """Return a stationary AR(1) process of unit variance along the last axis of `shape`."""
    values = rng.normal(size=shape)
    innovation_std = (1 - autocorrelation**2) ** 0.5
    for step in range(1, values.shape[-1]):
        values[..., step] *= innovation_std
        values[..., step] += autocorrelation * values[..., step - 1]
    return values


def generate_predictions(row_count, group_count, seed=0):
    """Return positive `y`, `p`, `w`, and integer keys `g` in random order."""
    rng = np.random.default_rng(seed)
    actual = rng.lognormal(4, 0.5, row_count)
    return pl.DataFrame(
        {
            "g": rng.integers(0, group_count, row_count),
            "y": actual,
            "p": actual * rng.lognormal(0, 0.1, row_count),
            "w": rng.uniform(0.5, 2, row_count),
        }
    )


def generate_categorical_predictions(row_count, group_count):
    """Return `generate_predictions` with Categorical keys."""
    keys = pl.col("g").cast(pl.String).cast(pl.Categorical)
    return generate_predictions(row_count, group_count).with_columns(keys)


def generate_forecasts(row_count, group_count):
    """Return `generate_predictions` with the quantile columns `lo` and `hi`."""
    frame = generate_predictions(row_count, group_count)
    return frame.with_columns(lo=pl.col("p") * 0.9, hi=pl.col("p") * 1.1)


def add_label_columns(frame, cardinalities, seed=1):
    """Add one Categorical column for each name and distinct count in `cardinalities`."""
    rng = np.random.default_rng(seed)
    return frame.with_columns(
        pl.Series(name, [f"{name}{index}" for index in range(count)], pl.Categorical(name)).gather(
            rng.integers(0, count, frame.height)
        )
        for name, count in cardinalities.items()
    )


def _add_day_column(frame):
    day_index = pl.int_range(frame.height) * 365 // frame.height
    return frame.with_columns(day=dt.date(2024, 1, 1) + pl.duration(days=day_index))


def _scale_errors(frame, **labels):
    """Double the errors of the rows that match `labels`."""
    is_injected = pl.all_horizontal(pl.col(name) == label for name, label in labels.items())
    return frame.with_columns(pl.col("p") + (pl.col("p") - pl.col("y")) * is_injected)


def generate_audit_frame(row_count, seed=0):
    """Return one year of rows with `AUDIT_SEGMENT_COLUMNS` and one injected segment."""
    frame = generate_predictions(row_count, 100, seed)
    frame = add_label_columns(frame, _AUDIT_CARDINALITIES, seed + 1000)
    frame = frame.with_columns(hour=np.random.default_rng(seed + 2000).integers(0, 24, row_count))
    return _add_day_column(_scale_errors(frame, a="a1", c="c5"))


def generate_search_frame(row_count):
    """Return rows with the eight `SEARCH_COLUMNS` and one injected segment."""
    frame = generate_predictions(row_count, 1).drop("g", "w")
    return _scale_errors(add_label_columns(frame, _SEARCH_CARDINALITIES), b="b1", d="d5")


def generate_wide_frame(row_count=20_000, column_count=100):
    """Return `day`, the clusters `g`, and numeric features `x0`, `x1` and so on. `x0` matters."""
    rng = np.random.default_rng(3)
    features = {f"x{index}": rng.normal(size=row_count) for index in range(column_count)}
    frame = _add_day_column(generate_predictions(row_count, 200).drop("w")).with_columns(**features)
    return frame.with_columns(pl.col("p") + (pl.col("p") - pl.col("y")) * (pl.col("x0") > 1))


def generate_sweep_frame(row_count):
    """Return two models, `day`, `split` and the label columns `a`, `b` and `c`."""
    rng = np.random.default_rng(2)
    splits = pl.Series(["train", "test"], dtype=pl.Categorical("split"))
    frame = generate_predictions(row_count, min(1000, row_count // 50)).with_columns(
        q=pl.col("y") * rng.lognormal(0, 0.1, row_count),
        split=splits[rng.integers(0, 2, row_count)],
    )
    return add_label_columns(_add_day_column(frame.drop("w")), {"a": 4, "b": 12, "c": 30})


def write_flights_test_split(directory):
    """Write the test rows of the flights to a Parquet file in `directory`, and return its path."""
    path = directory / "flights.parquet"
    pl.read_parquet(FLIGHTS_PATH).filter(split="test").write_parquet(path)
    return path

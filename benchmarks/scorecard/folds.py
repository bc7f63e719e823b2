"""Repeated cross-validation of two models that are really refitted."""

from functools import partial

import numpy as np
import polars as pl
from scipy import stats

import polars_regmetrics as prm
from benchmarks.scorecard.cases import ALPHA, Case, has_verdict

ROW_COUNT = 200
FOLD_COUNT = 5
FEATURE_COUNT = 10


def cross_validate(seed, factor=1.0, repeat_count=4):
    """Return out-of-fold predictions of two least-squares fits, each on its own features.

    Both sets of features are equally useful. The errors of "b" are then multiplied by `factor`.
    """
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(2, ROW_COUNT, FEATURE_COUNT))
    actual = 0.3 * features.sum(axis=(0, 2)) + rng.normal(size=ROW_COUNT)
    frames = []
    for repeat in range(repeat_count):
        for fold, rows in enumerate(np.split(rng.permutation(ROW_COUNT), FOLD_COUNT)):
            predictions = {
                name: x[rows] @ np.linalg.lstsq(np.delete(x, rows, 0), np.delete(actual, rows))[0]
                for name, x in zip("ab", features, strict=True)
            }
            keys = {"repeat": repeat, "fold": fold, "row_id": rows}
            frames.append(pl.DataFrame(keys | {"y": actual[rows]} | predictions))
    return pl.concat(frames).with_columns(b=pl.col("y") - factor * (pl.col("y") - pl.col("b")))


def compute_corrected_p_value(frame):
    """Return that of the corrected resampled t-test (Nadeau and Bengio, 2003) on the MAE."""
    difference = (pl.col("y") - pl.col("b")).abs() - (pl.col("y") - pl.col("a")).abs()
    means = frame.group_by("repeat", "fold").agg(difference.mean())["y"].to_numpy()
    error = np.sqrt((1 / len(means) + 1 / (FOLD_COUNT - 1)) * means.var(ddof=1))
    return 2 * stats.t.sf(abs(means.mean()) / error, len(means) - 1)


def compare_models(repeat_count, fold, seed, factor):
    frame = cross_validate(seed, factor, repeat_count)
    table = prm.audit(frame, actual="y", predicted=["a", "b"], fold=fold).compare("a")
    return has_verdict(table), compute_corrected_p_value(frame) <= ALPHA


CASES = [
    Case(
        f"5 folds, {count} repeats",
        method,
        partial(compare_models, count, fold),
        1.2,
        "corrected t",
    )
    for count, method, fold in [
        (1, "compare, fold=", "fold"),
        (4, "compare, fold=", ["repeat", "fold"]),
        (4, "compare, id detected", None),
    ]
]

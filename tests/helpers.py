"""Data builders and assertions shared by the test modules."""

import math
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import polars_regmetrics as prm

ROOT = Path(__file__).parents[1]
FLIGHT_COLUMNS = ["carrier", "origin", "dest", "hour", "distance", "dep_delay"]
FLIGHT_MODELS = ["ridge", "gbm", "gbm_mae"]
FORECAST = {0.1: "q10", 0.5: "p", 0.9: "q90"}

FORECAST_METRIC_NAMES = (
    "coverage",
    "below_rate",
    "above_rate",
    "interval_width",
    "interval_score",
    "wis",
    "wql",
    "msis",
    "scaled_pinball",
    "wis_dispersion",
    "wis_overprediction",
    "wis_underprediction",
    "crossing_rate",
)
# These metrics are proportional to the total weight.
TOTAL_METRIC_NAMES = ("total_error", "tracking_signal", "total_weight")

# Arguments for required parameters, and non-default values of some optional parameters.
_ARGUMENTS = {
    "error_quantile": [(0.3,)],
    "quantile_ae": [(0.9,)],
    "power_error": [(3,)],
    "huber": [(2.5,)],
    "pseudo_huber": [(2.5,)],
    "pinball": [(0.9,)],
    "expectile": [(0.8,)],
    "asymmetric_mae": [(3, 0.5)],
    "epsilon_insensitive": [(1.5,)],
    "linex": [(0.3,)],
    "within": [(2,)],
    "within_percent": [(0.1,)],
    "outlier_rate": [(1.5,)],
    "nrmse": [("mean",), ("range",), ("std",), ("iqr",)],
    "msle": [(), (10,)],
    "adjusted_r2": [(3,)],
    "tweedie_deviance": [(-1,), (0,), (1.5,), (3,)],
    "d2_tweedie": [(0,), (1.5,)],
    "d2_pinball": [(0.8,)],
    "interval_score": [(0.8,), (0.8, "scale")],
    **{name: [("scale",)] for name in ("mase", "msse", "rmsse", "scaled_pinball")},
    "msis": [(0.8, "scale")],
    "crps": [(), ("fair",)],
    **{name: [("base",)] for name in ("relative_mae", "relative_rmse")},
    **{name: [(0.8,)] for name in ("coverage", "below_rate", "above_rate", "interval_width")},
}
METRIC_ARGUMENTS = {
    getattr(prm.metrics, name)(*arguments): arguments
    for name in prm.metrics.__all__
    for arguments in _ARGUMENTS.get(name, [()])
}
EVERY_METRIC = list(METRIC_ARGUMENTS)
for_each_metric = pytest.mark.parametrize("metric", EVERY_METRIC, ids=lambda metric: metric.name)
for_each_weight = pytest.mark.parametrize("weight", [None, "w"])


def get_shared_path(name):
    path = ROOT.parent / "shared" / name
    if not path.exists():
        pytest.skip("needs the reference data in ../shared")
    return path


def build_sample_frame(rows=60, seed=0, groups=3):
    """Return positive values in every column that a built-in metric reads."""
    rng = np.random.default_rng(seed)
    y = rng.uniform(10, 40, rows)
    p = y + rng.uniform(-5, 6, rows)
    return pl.DataFrame(
        {
            "g": rng.integers(0, groups, rows),
            "y": y,
            "p": p,
            "q10": p - rng.uniform(-0.5, 4, rows),
            "q90": p + rng.uniform(-0.5, 4, rows),
            "base": y + rng.uniform(-8, 8, rows),
            "scale": rng.uniform(1, 3, rows),
            "w": rng.uniform(0.5, 2, rows),
        }
    )


def build_synthetic_flights(row_count=12_000, seed=0):
    """Return seeded data with the columns of the flights data and known effects.

    `split` is "test" from May to August. All errors share a daily effect, and are twice as large
    where `distance` exceeds 2000. The bias of `ridge` rises from -6 in May to 6 in August. Both
    `gbm` models cap `dep_delay` at 300, so they under-predict the far tail.
    """
    rng = np.random.default_rng(seed)
    day = rng.integers(0, 243, row_count)
    month = (np.datetime64("2013-01-01") + day.astype("m8[D]")).astype("datetime64[M]").astype(
        int
    ) % 12 + 1
    distance = rng.integers(100, 2500, row_count)
    is_extreme = rng.random(row_count) < 0.012
    delay = np.where(is_extreme, rng.uniform(300, 600, row_count), rng.exponential(30, row_count))
    noise = rng.normal(0, 8, row_count) * (1 + (distance > 2000)) + rng.normal(0, 2, 243)[day]
    capped_delay = delay.clip(max=300)
    return pl.DataFrame(
        {
            "date": pl.Series(np.datetime64("2013-01-01") + day.astype("m8[D]")),
            "split": np.where(month >= 5, "test", "train"),
            "carrier": rng.choice(["AA", "B6", "DL", "UA"], row_count),
            "origin": rng.choice(["EWR", "JFK", "LGA"], row_count),
            "dest": rng.choice(["ATL", "BOS", "LAX", "MIA", "ORD"], row_count),
            "tailnum": rng.integers(0, 200, row_count).astype(str),
            "hour": rng.integers(5, 23, row_count),
            "distance": distance,
            "dep_delay": delay.round(),
            "actual": pl.Series(delay + noise).scatter(range(0, row_count, 50), None),
            "ridge": delay - np.where(month >= 5, 4 * (month - 6.5), 0),
            "gbm": capped_delay + rng.normal(0, 3, row_count),
            "gbm_mae": capped_delay,
            "q10": capped_delay - 12,
            "q50": capped_delay,
            "q90": capped_delay + 12,
        }
    )


def replace_values(frame, columns, row_indices, value):
    is_replaced = pl.int_range(pl.len()).is_in(row_indices)
    return frame.with_columns(
        pl.when(is_replaced).then(value).otherwise(name).alias(name) for name in columns
    )


def get_base_name(metric):
    """Return the name of `metric`, a `Metric` or a string, without its arguments."""
    return (metric if isinstance(metric, str) else metric.name).partition(":")[0]


def get_model(metric):
    if get_base_name(metric) == "crps":
        return prm.samples(["p", pl.col("p").alias("copy"), (2 * pl.col("p")).alias("double")])
    return prm.quantiles(FORECAST) if get_base_name(metric) in FORECAST_METRIC_NAMES else "p"


def build_expression(metric, weight=None):
    model = get_model(metric)
    scorer = (prm.reg(model) if model == "p" else model).against("y")
    return (scorer if weight is None else scorer.weighted(weight)).metric(metric).alias("value")


def evaluate_metric(frame, metric, weight=None, by=None, **arguments):
    audit = prm.audit(frame, actual="y", predicted={"m": get_model(metric)}, weight=weight)
    return audit.evaluate(by, metrics={"value": metric}, **arguments)


def compute_score(frame, metric, weight=None):
    """Return the value of `metric`, and assert that the expression and the audit agree on it."""
    value = frame.select(build_expression(metric, weight)).item()
    assert evaluate_metric(frame, metric, weight)["value"].item() == match_approx(value)
    return value


def match_approx(expected, rel=1e-9):
    if isinstance(expected, list):
        return [match_approx(value, rel) for value in expected]
    if expected is None or math.isinf(expected):
        return expected
    return pytest.approx(expected, rel=rel, abs=1e-11, nan_ok=True)

"""A seeded rolling-origin backtest with ragged series, and its figures by plain loops."""

import datetime as dt

import numpy as np
import polars as pl

import polars_regmetrics as prm

START = dt.date(2024, 1, 1)
SEASON = 7
ROLES = {"actual": "y", "series": "id", "time": "ds", "cutoff": "cutoff"}


def build_history(series_count=12, day_count=120, seed=0):
    """Return series of different sizes and starts, with a twentieth of the days absent."""
    rng, rows = np.random.default_rng(seed), []
    for index in range(series_count):
        size = rng.uniform(1, 20)
        for day in range(rng.integers(0, 40), day_count):
            if rng.random() > 0.05:
                value = size * (5 + day % 7 + rng.normal())
                rows.append((f"s{index}", f"r{index % 3}", START + dt.timedelta(day), value))
    return pl.DataFrame(rows, ["id", "region", "ds", "y"], orient="row")


def build_backtest(history, cutoff_days=(70, 75, 80, 90, 100), horizon=10, seed=1):
    cutoffs = pl.DataFrame({"cutoff": [START + dt.timedelta(day) for day in cutoff_days]})
    days = (pl.col("ds") - pl.col("cutoff")).dt.total_days()
    rows = history.join(cutoffs, how="cross").filter(days.is_between(1, horizon))
    noise, weights = np.random.default_rng(seed).lognormal(0, 0.2, (2, 2, rows.height))
    rows = rows.with_columns(a=pl.col("y") * noise[0], b=pl.col("y") * noise[1] ** 2, w=weights[0])
    return rows.sample(fraction=0.9, shuffle=True, seed=seed)


HISTORY = build_history()
BACKTEST = build_backtest(HISTORY)


def create_audit(backtest=BACKTEST, history=HISTORY, **options):
    defaults = ROLES | {"predicted": ["a", "b"], "history": history, "season": SEASON}
    return prm.audit(backtest, **defaults | options)


def compute_scale(history, name, cutoff, power):
    actuals = dict(history.filter(pl.col("id") == name, pl.col("ds") <= cutoff)["ds", "y"].rows())
    lag = dt.timedelta(SEASON)
    return np.mean(
        [abs(y - actuals[t - lag]) ** power for t, y in actuals.items() if t - lag in actuals]
    )


def compute_window_scores(rows, model, history=HISTORY):
    """Return a row of metrics for each series and cutoff."""
    scores = []
    for (name, cutoff), window in rows.partition_by("id", "cutoff", as_dict=True).items():
        y, p = window["y", model].to_numpy().T
        scores.append(
            {
                "mae": np.mean(abs(y - p)),
                "rmse": np.sqrt(np.mean((y - p) ** 2)),
                "smape": np.mean(2 * abs(y - p) / (abs(y) + abs(p))),
                "median_ae": np.median(abs(y - p)),
                "mase": np.mean(abs(y - p)) / compute_scale(history, name, cutoff, 1),
                "rmsse": np.sqrt(np.mean((y - p) ** 2) / compute_scale(history, name, cutoff, 2)),
            }
        )
    return pl.DataFrame(scores)

"""The compared cases of `benchmarks.regression --results`, and the comparison of their tables."""

import datetime as dt
from functools import cache, partial
from operator import methodcaller

import numpy as np
import polars as pl

import polars_regmetrics as prm
from benchmarks import datasets, workloads

TOLERANCE = 1e-9
_ROW_COUNT = 20_000
_METRICS = [
    *("mae", "rmse", "bias", "wape", "mape", "r2", "pearson", "pinball:0.9", "error_skew"),
    *("max_ae", "median_ae", "outlier_rate", "d2_absolute_error", "tail_share", "spearman"),
]
_FORECAST_METRICS = ["mae", "wis", "coverage:0.8", "interval_width:0.8", "crossing_rate"]


def generate_frame(row_count=_ROW_COUNT, *, has_nulls=False, has_dates=False):
    """Return two models, a quantile forecast, weights, clusters and segment columns."""
    rng = np.random.default_rng(4)
    frame = datasets.generate_audit_frame(row_count).with_columns(
        g=pl.col("g") % 7,
        q=pl.col("y") * rng.lognormal(0.01, 0.11, row_count),
        lo=pl.col("p") * 0.88,
        hi=pl.col("p") * 1.14,
        split=rng.choice(["train", "test"], row_count),
    )
    if has_nulls:
        frame = frame.with_columns(
            pl.when(pl.Series(rng.random(row_count) > 0.03)).then(pl.col(name))
            for name in ("y", "p", "q", "w", "g", "a", "hour", "lo")
        )
    return frame if has_dates else frame.drop("day")


def _add_timestamps(frame):
    offset = pl.duration(minutes=pl.int_range(frame.height) * 7)
    return frame.with_columns(timestamp=dt.datetime(2024, 1, 1, tzinfo=dt.UTC) + offset)


def _iterate_audits():
    """Yield the name, data loader, roles and calls of each scenario."""
    two_models = {"actual": "y", "predicted": ["p", "q"]}
    forecasts = {"actual": "y", "predicted": {"p": workloads.FORECAST, "q": _build_forecast("q")}}
    nulls, dates = {"has_nulls": True}, {"has_dates": True}
    scenarios = {
        "independent": (generate_frame, two_models),
        "200 rows": (partial(generate_frame, 200, **dates), two_models),
        "600,000 rows": (partial(generate_frame, 600_000, **nulls, **dates), two_models),
        "nulls": (partial(generate_frame, **nulls), two_models),
        "weights": (generate_frame, two_models | {"weight": "w"}),
        "clusters": (generate_frame, two_models | {"cluster": "d"}),
        "dates": (partial(generate_frame, **dates), two_models),
        "timestamps": (lambda: _add_timestamps(generate_frame()), two_models),
        "lazy, all roles": (
            lambda: generate_frame(**nulls, **dates).lazy(),
            two_models | {"weight": "w", "cluster": "d", "time": "day"},
        ),
        "errors only": (
            lambda: generate_frame(**dates).with_columns(pl.col("p", "q") - pl.col("y")),
            {"error": ["p", "q"]},
        ),
        "quantile forecasts": (partial(generate_frame, **nulls, **dates), forecasts),
    }
    metrics = {"errors only": ["mae", "rmse", "median_ae"], "quantile forecasts": _FORECAST_METRICS}
    for name, (load_data, roles) in scenarios.items():
        calls = _build_calls("g", "q", ["a", "c", "hour", "w"], metrics.get(name, _METRICS))
        yield name, load_data, roles, calls
    if datasets.FLIGHTS_PATH.exists():
        load_path = partial(str, datasets.FLIGHTS_PATH)
        build_calls = partial(_build_calls, "origin", "ridge", datasets.FLIGHTS_SEGMENT_COLUMNS)
        roles = {"actual": "actual", "predicted": ["ridge", "gbm", "gbm_mae"]}
        yield "flights", load_path, roles, build_calls(_METRICS)
        forecast = prm.quantiles({0.1: "q10", 0.5: "q50", 0.9: "q90"})
        roles = {"actual": "actual", "predicted": {"ridge": "ridge", "forecast": forecast}}
        yield "flights forecast", load_path, roles, build_calls(["mae", "rmse"])


def _build_forecast(median_column):
    return prm.quantiles({0.1: "lo", 0.5: median_column, 0.9: "hi"})


def _build_calls(by, baseline, segment_columns, metrics):
    """Return, by name, a function of an `Audit` for each method and its main options."""
    return {
        "evaluate": methodcaller("evaluate"),
        "evaluate by group": methodcaller("evaluate", by, metrics=metrics),
        "evaluate with intervals": methodcaller("evaluate", by, metrics=metrics, ci=0.95),
        "compare": methodcaller("compare", baseline),
        "compare rmse by group": methodcaller("compare", baseline, by=by, metric="rmse"),
        "over_time": methodcaller("over_time"),
        "over_time by group": methodcaller("over_time", "1w", by=by, metrics=metrics[:2]),
        "split_gap": methodcaller("split_gap", "split", by=by),
        "segments": methodcaller("segments", segment_columns, ci=0.95),
        "segments depth 2": methodcaller("segments", segment_columns[:3], depth=2, min_rows=20),
        "worst_segments": methodcaller("worst_segments", segment_columns),
        "worst_segments with baseline": methodcaller(
            "worst_segments", segment_columns, baseline=baseline, metric="rmse"
        ),
        "diagnose": methodcaller("diagnose", by),
        "worst_rows": methodcaller("worst_rows"),
        "check": methodcaller("check", "mae_hi < 6 AND rmse < 20", by=by),
        "report": lambda audit: audit.report().tables,
        "report with options": lambda audit: (
            audit.report(segment_columns, baseline=baseline, split="split", metric="rmse").tables
        ),
    }


@cache
def get_cases():
    """Return, by name, each case's data loader, its roles and its function of the `Audit`."""
    return {
        f"{scenario_name}: {call_name}": (cached_loader, roles, call)
        for scenario_name, load_data, roles, calls in _iterate_audits()
        for cached_loader in [cache(load_data)]
        for call_name, call in calls.items()
    }


def run_case(name):
    """Return the tables of case `name` by label, or the type and message of its exception."""
    load_data, roles, call = get_cases()[name]
    try:
        result = call(prm.audit(load_data(), **roles))
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return {"result": result} if isinstance(result, pl.DataFrame) else dict(result)


def _describe_column_difference(old, new):
    """Return how Series `new` differs from `old`, or None if they agree within `TOLERANCE`."""
    if old.dtype.base_type() != new.dtype.base_type():
        return f"dtype {old.dtype} -> {new.dtype}"
    if old.dtype.is_float():
        is_close = np.isclose(old, new, rtol=TOLERANCE, atol=TOLERANCE, equal_nan=True)
        is_equal = is_close & (old.is_null() == new.is_null()).to_numpy()
    else:
        # The text form makes NaN equal to NaN inside a struct or a list.
        pairs = zip(old.to_list(), new.to_list(), strict=True)
        is_equal = np.array([repr(left) == repr(right) for left, right in pairs], dtype=bool)
    if is_equal.all():
        return None
    index = int(is_equal.argmin())
    return f"{(~is_equal).sum()} of {len(old)} rows, as {old[index]!r} -> {new[index]!r}"


def _list_key_differences(kind, old_keys, new_keys):
    removed = [key for key in old_keys if key not in new_keys]
    added = [key for key in new_keys if key not in old_keys]
    return [
        f"{kind} {action}: {', '.join(keys)}"
        for action, keys in [("removed", removed), ("added", added)]
        if keys
    ]


def _list_table_differences(old, new):
    differences = _list_key_differences("columns", old.columns, new.columns)
    shared_columns = [name for name in old.columns if name in new.columns]
    if shared_columns != [name for name in new.columns if name in old.columns]:
        differences.append(f"column order {old.columns} -> {new.columns}")
    if old.height != new.height:
        return [*differences, f"{old.height} rows -> {new.height} rows"]
    for name in shared_columns:
        if description := _describe_column_difference(old[name], new[name]):
            differences.append(f"{name}: {description}")
    return differences


def list_differences(old, new):
    """Return one line for each difference between two results of `run_case`."""
    if isinstance(old, str) or isinstance(new, str):
        old, new = (result if isinstance(result, str) else "a result" for result in (old, new))
        is_same_type = old.partition(":")[0] == new.partition(":")[0]
        return [] if is_same_type else [f"{old} -> {new}"]
    return _list_key_differences("tables", old, new) + [
        f"{label}: {difference}"
        for label in old
        if label in new
        for difference in _list_table_differences(old[label], new[label])
    ]

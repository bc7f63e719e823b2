"""Each feature as a hand-written Polars query. As a script: FEATURE PARQUET_PATH."""

import sys

import polars as pl
lazy from scipy.optimize import isotonic_regression

FIVE_METRICS = ["mae", "rmse", "mape", "r2", "max_ae"]
THREE_METRICS = FIVE_METRICS[:3]
ERROR = pl.col("y") - pl.col("p")
NORMAL_CRITICAL_VALUE = 1.96


def build_aggregates(predicted="p", weight=None):
    """Return the metrics by name. All but the median run on the streaming engine."""
    actual = pl.col("y")
    error = actual - pl.col(predicted)

    def compute_mean(values):
        if weight is None:
            return values.mean()
        return (pl.col(weight) * values).sum() / pl.col(weight).sum()

    if weight is None:
        variance = actual.var(ddof=0)
    else:
        variance = compute_mean(actual * actual) - compute_mean(actual) ** 2
    return {
        "mae": compute_mean(error.abs()),
        "rmse": compute_mean(error * error).sqrt(),
        "mape": compute_mean((error / actual).abs()),
        "r2": 1 - compute_mean(error * error) / variance,
        "max_ae": error.abs().max(),
        "median_ae": error.abs().median(),
    }


def aggregate_groups(frame, aggregates, by="g"):
    return frame.lazy().group_by(by).agg(**aggregates).collect()


def format_output_name(metric_name, model):
    """Return the column name of a metric. Model "p" has no suffix."""
    return metric_name if model == "p" else f"{metric_name}_{model}"


def aggregate_metrics(frame, by, models, weight, metric_names):
    aggregates = {
        format_output_name(name, model): aggregate
        for model in models
        for name, aggregate in build_aggregates(model, weight).items()
        if name in metric_names
    }
    return aggregate_groups(frame, aggregates, by)


def evaluate_metrics(frame, by="g", models=("p",), weight=None, metric_names=FIVE_METRICS):
    return aggregate_metrics(frame, by, models, weight, metric_names).sort(by)


def compute_interval_moments(frame):
    """Return the three moments that a skew-corrected interval needs."""
    loss = ERROR.abs()
    moments = {"mae": loss.mean(), "square": (loss * loss).mean(), "cube": (loss**3).mean()}
    return aggregate_groups(frame, moments | {"n": pl.len()}).sort("g")


def compare_models(frame):
    loss, baseline_loss = ERROR.abs(), (pl.col("y") - pl.col("q")).abs()
    aggregates = {
        "value": loss.mean(),
        "baseline_value": baseline_loss.mean(),
        "half_width": NORMAL_CRITICAL_VALUE * (loss - baseline_loss).std() / pl.len().sqrt(),
    }
    table = aggregate_groups(frame, aggregates)
    return table.with_columns(diff=pl.col("value") - pl.col("baseline_value")).sort("g")


def evaluate_months(frame):
    period = pl.col("day").dt.truncate("1mo").alias("period")
    return aggregate_groups(frame, {"mae": ERROR.abs().mean()}, period).sort("period")


def compare_splits(frame):
    loss = ERROR.abs()
    aggregates = {"value": loss.mean(), "variance": loss.var() / pl.len()}
    table = aggregate_groups(frame, aggregates, ["g", "split"])
    return table.filter(split="test").join(table.filter(split="train"), on="g").sort("g")


def aggregate_grouping_sets(frame, grouping_sets, aggregates):
    queries = [frame.lazy().group_by(keys).agg(**aggregates) for keys in grouping_sets]
    return pl.concat(pl.collect_all(queries), how="diagonal")


def evaluate_segments(frame):
    grouping_sets = [["a"], ["b"], ["c"], ["a", "b"], ["a", "c"], ["b", "c"]]
    return aggregate_grouping_sets(frame, grouping_sets, {"mae": ERROR.abs().mean()})


def describe_errors(frame):
    absolute_error, squared_error = ERROR.abs(), ERROR * ERROR
    top_decile = absolute_error.top_k(pl.len() // 10)
    return (
        frame.lazy()
        .select(
            mae=absolute_error.mean(),
            mse=squared_error.mean(),
            p95_ae=absolute_error.quantile(0.95, "linear"),
            max_ae=absolute_error.max(),
            outlier_rate=(absolute_error > 3 * ERROR.std(ddof=0)).mean(),
            top10_share_mse=top_decile.pow(2).sum() / squared_error.sum(),
            top10_share_mae=top_decile.sum() / absolute_error.sum(),
            error_skew=ERROR.skew(),
            error_kurtosis=ERROR.kurtosis(),
            actual_skew=pl.col("y").skew(),
        )
        .collect()
    )


def select_worst_rows(frame):
    return frame.lazy().with_columns(error=ERROR).top_k(20, by=pl.col("error").abs()).collect()


def check_threshold(frame):
    return evaluate_metrics(frame, metric_names=["mae"]).with_columns(passed=pl.col("mae") < 100)


def decompose_score(frame):
    rows = frame.lazy().select("y", "p").sort("p").collect()
    y = pl.col("y")
    fit = pl.lit(isotonic_regression(rows["y"].to_numpy()).x)
    score, recalibrated = (((y - x) ** 2).mean() for x in (pl.col("p"), fit))
    return rows.select(
        score=score,
        miscalibration=score - recalibrated,
        discrimination=y.var(ddof=0) - recalibrated,
        uncertainty=y.var(ddof=0),
    )


def compute_calibration(frame):
    frame = frame.lazy().select("y", "p").collect()
    edges = frame["p"].quantile([k / 10 for k in range(1, 10)], "linear")
    bins = frame.lazy().group_by(bin=pl.col("p").bin_intervals(edges, labels=False))
    means = bins.agg(pl.len(), pl.std("y"), mean_predicted=pl.mean("p"), mean_actual=pl.mean("y"))
    return means.sort("bin").collect(engine="streaming")


def decompose_change(frame):
    loss = ERROR.abs()
    table = aggregate_groups(
        frame, {"n": pl.len(), "value": loss.mean(), "variance": loss.var()}, ["g", "split"]
    )
    table = table.with_columns(share=pl.col("n") / pl.col("n").sum().over("split"))
    table = table.filter(split="test").join(table.filter(split="train"), on="g").sort("g")
    share = (pl.col("share") + pl.col("share_right")) / 2
    return table.with_columns(rate_effect=share * (pl.col("value") - pl.col("value_right")))


QUERIES = {
    "evaluate": evaluate_metrics,
    "intervals": compute_interval_moments,
    "median": lambda frame: evaluate_metrics(frame, metric_names=["median_ae"]),
    "compare": compare_models,
    "over_time": evaluate_months,
    "split_gap": compare_splits,
    "segments": evaluate_segments,
    "diagnose": describe_errors,
    "worst_rows": select_worst_rows,
    "check": check_threshold,
    "compute_calibration": compute_calibration,
    "decompose_score": decompose_score,
    "decompose_change": decompose_change,
}

if __name__ == "__main__":
    feature_name, path = sys.argv[1:]
    print(QUERIES[feature_name](pl.scan_parquet(path)).write_csv(), end="")

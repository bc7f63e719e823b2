"""How errors and predictions are distributed, on complete rows. No table grows with the rows."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import NormalDist
from typing import Any, Literal

import numpy as np
import polars as pl

from polars_regmetrics._analysis.base.context import AnalysisContext
from polars_regmetrics._analysis.scoring.evaluate import combine_model_tables, evaluate_groups
from polars_regmetrics._analysis.scoring.worst_rows import build_error
from polars_regmetrics._core.roles import PointPrediction
from polars_regmetrics._core.schema import resolve_float
from polars_regmetrics._engine.binning.histogram import Histogram, SymmetricBuckets, UniformBins
from polars_regmetrics._engine.planning.grouping import CELL, Grouping, GroupKeys, SamplingUnitKey
from polars_regmetrics._engine.planning.plan import AggregateRequest
from polars_regmetrics._engine.planning.row_expr import compute_key
from polars_regmetrics._engine.planning.specs import ROW_COUNT, Term, build_sum
from polars_regmetrics.metrics import mae, max_ae

BOX_LEVELS = frozendict(p05=0.05, p25=0.25, p50=0.5, p75=0.75, p95=0.95)

_MAX_HISTOGRAM_BINS = 70
_MAX_DENSITY_BINS = 50
_MAX_QQ_POINTS = 61


def _choose_bins(histograms: Sequence[Histogram], tail_share: float, max_count: int) -> UniformBins:
    """Return bins over nearly all values, but not so wide that outliers compress the rest."""
    levels = [tail_share, 0.1, 0.9, 1 - tail_share]
    low, lower, upper, high = np.array([h.estimate_quantiles(levels) for h in histograms]).T
    max_distance = 12 * (upper.max() - lower.min()) or np.inf
    values = np.concatenate([*(histogram.values for histogram in histograms), lower, upper])
    inliers = values[
        (values >= lower.min() - max_distance) & (values <= upper.max() + max_distance)
    ]
    return UniformBins.from_range(
        max(low.min(), inliers.min()), min(high.max(), inliers.max()), max_count
    )


@dataclass(frozen=True, eq=False)
class _Errors:
    """One model's error as an expression, and `buckets` that cover its `row_count` values."""

    value: pl.Expr
    row_count: int
    buckets: SymmetricBuckets


def _map_models[T](
    context: AnalysisContext, compute: Callable[[AnalysisContext, str], T]
) -> dict[str, T]:
    """Return `compute` of each point model. It runs once for these rows."""
    points = context.with_point_models().roles.point_columns

    def get_result(name: str) -> T:
        key = compute_key(compute.__name__, points[name])
        return context.get_memoized(key, partial(compute, context, name))

    return dict(zip(points, context.map_tasks(get_result, points), strict=True))


def _summarize_errors(context: AnalysisContext, name: str) -> _Errors:
    context.require_rows("The distribution of the errors")
    point = context.roles.point_columns[name]
    own = context.with_models({name: PointPrediction(point)}).with_pooled_rows()
    table = evaluate_groups(own, GroupKeys(), {"mae": mae(), "max": max_ae()}, None)
    row_count, mean, maximum = table["n", "mae", "max"].row(0)
    # One outlier can lift the mean far above the other errors, but by at most max / n.
    buckets = SymmetricBuckets(max(mean - maximum / row_count, maximum * 1e-13), maximum)
    return _Errors(build_error(context, point), row_count, buckets)


def _count_codes(
    context: AnalysisContext, grouping: Grouping, **codes: tuple[pl.Expr, int]
) -> pl.DataFrame:
    """Return the `rows` and the `weight` by group and by `codes`, each given with its size."""
    weight = build_sum(Term(factors=context.builder.weight_factors))
    keys = tuple(SamplingUnitKey(name, *code) for name, code in codes.items())
    table = context.get_aggregates(AggregateRequest((weight,), grouping, keys)).unit_table
    assert table is not None
    names, rows = [*grouping.key_names, *codes], ROW_COUNT.column.cast(pl.Int64)
    return table.select(*names, weight=weight.column, rows=rows).sort(names)


def _count_errors(context: AnalysisContext, errors: _Errors, grouping: Grouping) -> pl.DataFrame:
    buckets = errors.buckets
    table = _count_codes(context, grouping, code=(buckets.compute_code(errors.value), buckets.size))
    return table.with_columns(value=buckets.compute_midpoints(table["code"].to_numpy()))


def _build_histogram(context: AnalysisContext, name: str) -> Histogram:
    errors = _map_models(context, _summarize_errors)[name]
    table = _count_errors(context, errors, GroupKeys())
    return Histogram(table["value"].to_numpy(), table["weight"].to_numpy())


def _get_row_count(context: AnalysisContext) -> int:
    return next(iter(_map_models(context, _summarize_errors).values())).row_count


def _tabulate_histograms(
    context: AnalysisContext, build_columns: Callable[[Histogram], dict[str, Any]]
) -> pl.DataFrame:
    """Return the columns that `build_columns` derives from each model's fine histogram."""
    histograms = _map_models(context, _build_histogram)
    return pl.concat(
        pl.DataFrame({"predicted": name, **build_columns(histogram)})
        for name, histogram in histograms.items()
    )


def compute_histogram(context: AnalysisContext) -> pl.DataFrame:
    """Return the errors in equal bins. The outer two are open: they hold the tails."""
    max_count = min(_MAX_HISTOGRAM_BINS, 3 * math.isqrt(_get_row_count(context)))
    histograms = _map_models(context, _build_histogram)
    bins = _choose_bins(list(histograms.values()), 0.002, max_count)
    errors = _map_models(context, _summarize_errors)

    def build_table(name: str) -> pl.DataFrame:
        code = bins.compute_code(errors[name].value), bins.size
        return _count_codes(context, GroupKeys(), bin=code).select(
            *bins.compute_edges(pl.col("bin"), "error"),
            is_open=pl.col("bin").is_in([0, bins.size - 1]),
            rows="rows",
            share=pl.col("weight") / pl.col("weight").sum(),
        )

    return combine_model_tables(context, errors, build_table)


def compute_cumulative_errors(context: AnalysisContext) -> pl.DataFrame:
    """Return the share of rows whose absolute error is at most each value."""
    levels = np.concatenate([np.linspace(0, 0.96, 49), [0.97, 0.98, 0.99, 0.995]])
    return _tabulate_histograms(
        context,
        lambda x: {"share": levels, "absolute_error": x.to_absolute().estimate_quantiles(levels)},
    )


def compute_qq(context: AnalysisContext) -> pl.DataFrame:
    """Return the errors' quantiles, and those of a normal distribution with equal quartiles."""
    normal, row_count = NormalDist(), _get_row_count(context)
    max_z = -normal.inv_cdf(max(0.5 / max(row_count, 2), 1e-6))
    z = np.linspace(-max_z, max_z, min(_MAX_QQ_POINTS, row_count))
    levels = list(map(normal.cdf, z))

    def build_columns(histogram: Histogram) -> dict[str, Any]:
        lower, upper = histogram.estimate_quantiles([0.25, 0.75])
        expected = (lower + upper) / 2 + z * (upper - lower) / (2 * normal.inv_cdf(0.75))
        errors = histogram.estimate_quantiles(levels)
        return {"level": levels, "z": z, "error": errors, "normal": expected}

    return _tabulate_histograms(context, build_columns)


def compute_concentration(context: AnalysisContext) -> pl.DataFrame:
    """Return the share of absolute and of squared error that the largest errors carry."""
    shares = np.unique(np.r_[np.linspace(0, 1, 41), 0.001, 0.002, 0.005, 0.01, 0.015])

    def build_columns(histogram: Histogram) -> dict[str, Any]:
        histogram = histogram.to_absolute()
        errors = histogram.values[::-1] / (histogram.values[-1] or 1)
        terms = (histogram.weights[::-1] * errors**power for power in range(3))
        rows, *losses = (np.cumsum(np.r_[0, term]) for term in terms)
        absolute, squared = (
            np.interp(shares, rows / rows[-1], loss / (loss[-1] or np.nan)) for loss in losses
        )
        return {"largest": shares, "absolute": absolute, "squared": squared}

    return _tabulate_histograms(context, build_columns)


def compute_boxes(context: AnalysisContext, grouping: Grouping) -> pl.DataFrame:
    """Return the error's quantiles at `BOX_LEVELS` in each cell of `grouping`."""
    errors, levels = _map_models(context, _summarize_errors), list(BOX_LEVELS.values())

    def build_table(name: str) -> pl.DataFrame:
        counts = _count_errors(context, errors[name], grouping)
        cells, starts = np.unique(counts[CELL].to_numpy(), return_index=True)
        columns = (np.split(counts[key].to_numpy(), starts[1:]) for key in ("value", "weight"))
        boxes = [h.estimate_quantiles(levels) for h in map(Histogram, *columns, strict=True)]
        row_counts = np.add.reduceat(counts["rows"].to_numpy(), starts)
        quantiles = dict(zip(BOX_LEVELS, np.transpose(boxes), strict=True))
        return pl.DataFrame({CELL: cells, "n": row_counts, **quantiles})

    return combine_model_tables(context, errors, build_table)


def compute_density(context: AnalysisContext, y_name: Literal["actual", "error"]) -> pl.DataFrame:
    """Return row counts on a grid of the prediction and `y_name`. Border cells hold the tails."""
    context.require_rows("The distribution of the predictions")
    context.require_actual("This chart")
    points, actual = context.with_point_models().roles.point_columns, context.roles.actual
    assert actual is not None
    columns = [*points.values(), *([actual] if y_name == "actual" else [])]
    histograms = [
        Histogram(profile.values.to_numpy(), profile.row_counts.to_numpy())
        for profile in context.map_tasks(context.get_numeric_profile, columns)
    ]
    x_bins = y_bins = _choose_bins(histograms, 1e-4, _MAX_DENSITY_BINS)
    if y_name == "error":
        histograms = list(_map_models(context, _build_histogram).values())
        y_bins = _choose_bins(histograms, 1e-4, _MAX_DENSITY_BINS)

    def build_table(name: str) -> pl.DataFrame:
        x, y = (resolve_float(context.schema, column) for column in (points[name], actual))
        y_code = y_bins.compute_code(y if y_name == "actual" else y - x), y_bins.size
        table = _count_codes(
            context, GroupKeys(), x=(x_bins.compute_code(x), x_bins.size), y=y_code
        )
        return table.select(
            *x_bins.compute_edges(pl.col("x"), "prediction"),
            *y_bins.compute_edges(pl.col("y"), y_name),
            "rows",
        )

    return combine_model_tables(context, points, build_table)

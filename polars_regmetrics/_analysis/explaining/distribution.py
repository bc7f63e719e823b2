"""Tables of how errors and predictions are distributed. None grows with the number of rows."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from statistics import NormalDist

import numpy as np
import polars as pl

from polars_regmetrics._analysis.base.context import AnalysisContext
from polars_regmetrics._analysis.scoring.worst_rows import build_error
from polars_regmetrics._core.columns import Column
from polars_regmetrics._core.errors import InputError
from polars_regmetrics._core.schema import resolve_float
from polars_regmetrics._engine.binning.histogram import Histogram, SymmetricBuckets, UniformBins
from polars_regmetrics._engine.planning.grouping import CELL, Grouping, GroupKeys, SamplingUnitKey
from polars_regmetrics._engine.planning.plan import AggregateRequest
from polars_regmetrics._engine.planning.specs import ROW_COUNT, Term, build_sum, wrap_input

BOX_LEVELS = frozendict(p05=0.05, p25=0.25, p50=0.5, p75=0.75, p95=0.95)

_MAX_HISTOGRAM_BINS = 70
_MAX_DENSITY_BINS = 50
_MAX_QQ_POINTS = 61


def combine_model_tables(
    names: Iterable[str], build_table: Callable[[str], pl.DataFrame]
) -> pl.DataFrame:
    """Return the tables of the models in `names`, concatenated, with a column `predicted`."""
    return pl.concat(build_table(n).select(pl.lit(n).alias("predicted"), pl.all()) for n in names)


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


class DistributionTables:
    """Tables for the point models of a context whose rows are all usable."""

    def __init__(self, context: AnalysisContext, diagnosis: pl.DataFrame) -> None:
        """`diagnosis` has each model's n, mae and max_ae."""
        self.context, self.row_count = context, int(diagnosis["n"][0])
        roles = context.roles
        self._errors = {name: build_error(context, c) for name, c in roles.point_columns.items()}
        self._total_weight = ROW_COUNT
        if roles.weight is not None:
            weight = wrap_input(resolve_float(context.schema, roles.weight))
            self._total_weight = build_sum(Term(factors=(weight,)))
        self._buckets = {
            # One outlier can lift the mean far above the other errors, but by at most max / n.
            name: SymmetricBuckets(max(mae - maximum / self.row_count, maximum * 1e-13), maximum)
            for name, mae, maximum in diagnosis.select("predicted", "mae", "max_ae").iter_rows()
        }

    def _count_codes(self, grouping: Grouping, *keys: SamplingUnitKey) -> pl.DataFrame:
        """Return the `rows` and the `weight` for each group and combination of `keys`, sorted."""
        request = AggregateRequest((self._total_weight,), grouping, keys)
        table = self.context.provider.get_aggregates(request).unit_table
        assert table is not None
        names = [*grouping.key_names, *(key.name for key in keys)]
        rows = ROW_COUNT.column.cast(pl.Int64)
        return table.select(*names, weight=self._total_weight.column, rows=rows).sort(names)

    def _count_errors(self, model: str, grouping: Grouping) -> pl.DataFrame:
        buckets = self._buckets[model]
        key = SamplingUnitKey("bucket", buckets.compute_code(self._errors[model]), buckets.size)
        table = self._count_codes(grouping, key)
        return table.with_columns(value=buckets.compute_midpoints(table["bucket"].to_numpy()))

    @cached_property
    def _error_histograms(self) -> dict[str, Histogram]:
        tables = {model: self._count_errors(model, GroupKeys()) for model in self._errors}
        return {
            m: Histogram(t["value"].to_numpy(), t["weight"].to_numpy()) for m, t in tables.items()
        }

    @cached_property
    def prediction_histograms(self) -> dict[str, Histogram]:
        """The unweighted histogram of each model's predictions."""
        return {m: self._count_values(c) for m, c in self.context.roles.point_columns.items()}

    def _count_values(self, column: Column) -> Histogram:
        if self.context.roles.actual is None:
            raise InputError('This chart needs actuals: audit(actual="y", predicted="pred").')
        profile = self.context.provider.get_numeric_profile(
            resolve_float(self.context.schema, column)
        )
        return Histogram(profile.values.to_numpy(), profile.row_counts.to_numpy())

    @cached_property
    def histogram(self) -> pl.DataFrame:
        """The errors in equal bins. The outer two are open: they hold the tails."""
        max_count = min(_MAX_HISTOGRAM_BINS, 3 * math.isqrt(self.row_count))
        bins = _choose_bins(list(self._error_histograms.values()), 0.002, max_count)

        def build_table(model: str) -> pl.DataFrame:
            key = SamplingUnitKey("bin", bins.compute_code(self._errors[model]), bins.size)
            return self._count_codes(GroupKeys(), key).select(
                *bins.compute_edges(pl.col("bin"), "error"),
                is_open=pl.col("bin").is_in([0, bins.size - 1]),
                rows="rows",
                share=pl.col("weight") / pl.col("weight").sum(),
            )

        return combine_model_tables(self._errors, build_table)

    @cached_property
    def cumulative(self) -> pl.DataFrame:
        """The share of rows whose absolute error is at most each value."""
        levels = np.concatenate([np.linspace(0, 0.96, 49), [0.97, 0.98, 0.99, 0.995]])

        def build_table(model: str) -> pl.DataFrame:
            quantiles = self._error_histograms[model].to_absolute().estimate_quantiles(levels)
            return pl.DataFrame({"share": levels, "absolute_error": quantiles})

        return combine_model_tables(self._errors, build_table)

    @cached_property
    def qq(self) -> pl.DataFrame:
        """The errors' quantiles, and those of a normal distribution with equal quartiles."""
        normal = NormalDist()
        max_z = -normal.inv_cdf(max(0.5 / max(self.row_count, 2), 1e-6))
        z = np.linspace(-max_z, max_z, min(_MAX_QQ_POINTS, self.row_count))
        levels = list(map(normal.cdf, z))

        def build_table(model: str) -> pl.DataFrame:
            histogram = self._error_histograms[model]
            lower, upper = histogram.estimate_quantiles([0.25, 0.75])
            expected = (lower + upper) / 2 + z * (upper - lower) / (2 * normal.inv_cdf(0.75))
            errors = histogram.estimate_quantiles(levels)
            return pl.DataFrame({"level": levels, "z": z, "error": errors, "normal": expected})

        return combine_model_tables(self._errors, build_table)

    @cached_property
    def concentration(self) -> pl.DataFrame:
        """The share of absolute and of squared error that the largest errors carry."""
        shares = np.unique(np.r_[np.linspace(0, 1, 41), 0.001, 0.002, 0.005, 0.01, 0.015])

        def build_table(model: str) -> pl.DataFrame:
            histogram = self._error_histograms[model].to_absolute()
            errors = histogram.values[::-1] / (histogram.values[-1] or 1)
            terms = (histogram.weights[::-1] * errors**power for power in range(3))
            rows, *losses = (np.cumsum(np.r_[0, term]) for term in terms)
            absolute, squared = (
                np.interp(shares, rows / rows[-1], loss / (loss[-1] or np.nan)) for loss in losses
            )
            return pl.DataFrame({"largest": shares, "absolute": absolute, "squared": squared})

        return combine_model_tables(self._errors, build_table)

    def compute_boxes(self, grouping: Grouping) -> pl.DataFrame:
        """Return the error's quantiles at `BOX_LEVELS` in each cell of `grouping`."""

        def build_table(model: str) -> pl.DataFrame:
            counts = self._count_errors(model, grouping)
            cells, starts = np.unique(counts[CELL].to_numpy(), return_index=True)
            columns = (
                np.split(counts[name].to_numpy(), starts[1:]) for name in ("value", "weight")
            )
            levels = list(BOX_LEVELS.values())
            boxes = np.array(
                [h.estimate_quantiles(levels) for h in map(Histogram, *columns, strict=True)]
            )
            row_counts = np.add.reduceat(counts["rows"].to_numpy(), starts)
            quantiles = dict(zip(BOX_LEVELS, boxes.T, strict=True))
            return pl.DataFrame({CELL: cells, "n": row_counts, **quantiles})

        return combine_model_tables(self._errors, build_table)

    def _compute_density(
        self, x_bins: UniformBins, y_bins: UniformBins, y_name: str, y_values: dict[str, pl.Expr]
    ) -> pl.DataFrame:
        def build_table(model: str) -> pl.DataFrame:
            prediction = resolve_float(self.context.schema, self.context.roles.point_columns[model])
            x = SamplingUnitKey("x", x_bins.compute_code(prediction), x_bins.size)
            y = SamplingUnitKey("y", y_bins.compute_code(y_values[model]), y_bins.size)
            return self._count_codes(GroupKeys(), x, y).select(
                *x_bins.compute_edges(pl.col("x"), "prediction"),
                *y_bins.compute_edges(pl.col("y"), y_name),
                "rows",
            )

        return combine_model_tables(self._errors, build_table)

    @cached_property
    def actual_density(self) -> pl.DataFrame:
        """Row counts on a grid of prediction and actual. Border cells hold the tails."""
        histograms, actual = list(self.prediction_histograms.values()), self.context.roles.actual
        assert actual is not None
        bins = _choose_bins([self._count_values(actual), *histograms], 1e-4, _MAX_DENSITY_BINS)
        actuals = dict.fromkeys(self._errors, resolve_float(self.context.schema, actual))
        return self._compute_density(bins, bins, "actual", actuals)

    @cached_property
    def error_density(self) -> pl.DataFrame:
        """Row counts on a grid of prediction and error. Border cells hold the tails."""
        x_bins, y_bins = (
            _choose_bins(list(histograms.values()), 1e-4, _MAX_DENSITY_BINS)
            for histograms in (self.prediction_histograms, self._error_histograms)
        )
        return self._compute_density(x_bins, y_bins, "error", self._errors)

"""Compares a segment with the other rows that are alike in some control columns."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import combinations_with_replacement
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from polars_regmetrics._analysis.base.context import AnalysisContext
from polars_regmetrics._analysis.scoring.split_gap import compare_inside
from polars_regmetrics._analysis.segments.size_trend import SizeTrend
from polars_regmetrics._core.arrays import Array, ignore_float_errors
from polars_regmetrics._core.columns import Columns, list_columns, map_indices
from polars_regmetrics._core.roles import get_central_column
from polars_regmetrics._core.schema import resolve_names
from polars_regmetrics._definition.metric import Metric, MetricDefinition
from polars_regmetrics._definition.rows import Rows
from polars_regmetrics._engine.binning.bins import build_binning
from polars_regmetrics._engine.binning.profile import ColumnProfile
from polars_regmetrics._engine.planning.grouping import GroupKeys, group_by_columns
from polars_regmetrics._engine.planning.influence import plan_column_mean
from polars_regmetrics._engine.planning.plan import AggregateRequest
from polars_regmetrics._engine.planning.planned_rows import PlannedMetric
from polars_regmetrics._engine.planning.row_expr import compute_key
from polars_regmetrics._engine.planning.specs import Term, build_sum, wrap_input
from polars_regmetrics._engine.state.aggregate_state import GROUP_INDEX
from polars_regmetrics._inference.contrasts import RATIO_COLUMNS

PREDICTED = "predicted"
_MAX_STRATUM_COUNT = 200
_MIN_BIN_COUNT = 5
_MIN_MATCHING_ROWS = 5
_MIN_RELATIVE_VARIANCE = 1e-10
_MAX_WEIGHT_STATISTIC = 2.0
_MAX_DISCRETE_WEIGHTS = 31

_MIN_OUTLIER_ENRICHMENT = 0.05
_MAX_MATCHED_P_VALUE = 0.01
_NORMAL_QUANTILE = 1.96


def _compute_mean_score(rows: Rows) -> pl.Expr:
    return rows.mean(rows.error)


_SCORE, _SIGNED_SCORE = (MetricDefinition(_compute_mean_score, best)() for best in ("low", "zero"))


def list_control_names(schema: pl.Schema, control_for: Columns) -> list[str]:
    """Return the names of the columns in `control_for`, and `PREDICTED` if it has that."""
    return [
        name
        for column in list_columns(control_for)
        for name in (
            [PREDICTED]
            if isinstance(column, str) and column == PREDICTED
            else resolve_names(schema, "control_for", column)
        )
    ]


def build_control_profiles(
    context: AnalysisContext, names: Sequence[str], models: Collection[str]
) -> tuple[AnalysisContext, dict[str, list[ColumnProfile]]]:
    """Profile the columns in `names` for each of `models`, whose prediction is `PREDICTED`."""
    if names:
        context.require_rows("control_for=")
    provider, profiles = context.provider.get_profiles([n for n in names if n != PREDICTED])
    by_model = dict.fromkeys(models, profiles)
    if PREDICTED in names:
        context.require_actual('control_for="predicted"')
        columns = (get_central_column(context.roles.models[name]) for name in models)
        predictions = context.map_tasks(context.get_numeric_profile, columns)
        for name, profile in zip(models, predictions, strict=True):
            by_model[name] = [*profiles, replace(profile, name=PREDICTED)]
    return context.with_provider(provider), by_model


def _build_weight_profile(
    context: AnalysisContext, profiles: Sequence[ColumnProfile]
) -> ColumnProfile | None:
    """Return the profile of a varying weight, if `profiles` has the prediction but not the weight.

    The variance of a rate is its prediction over its exposure, so both determine the error's size.
    """
    weight, names = context.roles.weight, [profile.name for profile in profiles]
    if weight is None or PREDICTED not in names or (isinstance(weight, str) and weight in names):
        return None
    profile = context.get_numeric_profile(weight)
    if (profile.values.is_finite() & (profile.values > 0)).sum() < 2:
        return None
    # One bin for each of many values would leave too few rows in a stratum.
    return replace(profile, is_exact=profile.is_exact and len(profile.values) <= _MIN_BIN_COUNT)


def _scale_covariate(value: pl.Expr, values: pl.Series) -> pl.Expr:
    """Return `value` centered and scaled by the quantiles of `values`, or 0 if it is not finite."""
    finite = values.filter(values.is_finite()).cast(pl.Float64).to_numpy()
    low, center, high = np.quantile(finite, [0.1, 0.5, 0.9])
    scaled = (value.cast(pl.Float64) - center) / (high - low or 1.0)
    return pl.when(scaled.is_finite()).then(scaled).otherwise(0.0)


def _compute_weight_statistic(products: Array, row_counts: Array, keys: pl.DataFrame) -> float:
    """Return the z statistic of the last covariate's slope, within strata merged by `keys`.

    `products` has each stratum's sums of products of 1, the covariates and the pseudo-value.
    """
    indices = keys.select(pl.struct(pl.all()).rank("dense") - 1).to_series().to_numpy()
    merged = np.zeros_like(products)
    np.add.at(merged, indices, products)
    inverse = np.linalg.pinv(merged[:, :-2, :-2], rtol=1e-12, hermitian=True)
    partial = merged[:, -2:, -2:] - merged[:, -2:, :-2] @ inverse @ merged[:, :-2, -2:]
    squares, totals = (np.diagonal(x, axis1=1, axis2=2) for x in (partial, merged[:, -2:, -2:]))
    is_varying = (squares > _MIN_RELATIVE_VARIANCE * totals).all(axis=1)
    correlations = (partial[:, 0, 1] / np.sqrt(squares.prod(axis=1)))[is_varying]
    counts = np.bincount(indices, row_counts, len(merged))[is_varying]
    return float(correlations @ counts / math.sqrt(max(counts.sum(), 1)))


class Scores(NamedTuple):
    """A `column` to add with its `stages`, its `mean`, and the `strata` that it was fitted in."""

    column: pl.Expr
    stages: Sequence[dict[str, pl.Expr]]
    mean: PlannedMetric
    strata: Strata


@dataclass(frozen=True, eq=False)
class Strata:
    """The `grouping` of rows that are alike, and the numeric `covariates` that vary within it."""

    grouping: GroupKeys
    covariates: Sequence[pl.Expr]
    log_sizes: Sequence[pl.Expr] = ()
    """The logarithms of the prediction and of a varying weight, if there is no other control."""
    without_weight: Strata | None = None
    """The strata without the weight, if that is the last key and the last covariate."""
    has_discrete_weight: bool = False

    @classmethod
    def from_profiles(
        cls, context: AnalysisContext, profiles: Sequence[ColumnProfile]
    ) -> tuple[AnalysisContext, Strata]:
        """Cut the columns of `profiles` into more strata, the more rows there are."""
        numeric = [p for p in profiles if p.kind == "numbers" and p.values.is_finite().any()]
        stratum_count = min(math.sqrt(profiles[0].row_counts.sum()) / 4, _MAX_STRATUM_COUNT)
        bin_count = max(round(stratum_count ** (1 / max(len(numeric), 1))), _MIN_BIN_COUNT)
        codes = [build_binning(profile, bin_count=bin_count).code for profile in profiles]
        covariates = [_scale_covariate(profile.value, profile.values) for profile in numeric]
        has_trend = [profile.name for profile in profiles] == [PREDICTED]
        log_sizes = [profiles[0].value.log()] if has_trend else []
        if (weight := _build_weight_profile(context, profiles)) is not None:
            weight_bin_count = max(round(math.sqrt(bin_count)), _MIN_BIN_COUNT)
            codes.append(build_binning(weight, bin_count=weight_bin_count).code)
        provider, keys = context.provider.cache_expressions(codes)
        strata = cls(group_by_columns(keys[: len(profiles)]), covariates, log_sizes)
        if weight is not None:
            log_weight = weight.value.log()
            strata = cls(
                group_by_columns(keys),
                [*covariates, _scale_covariate(log_weight, weight.values.log())],
                [*log_sizes, log_weight] if has_trend else [],
                without_weight=strata,
                has_discrete_weight=len(weight.values) <= _MAX_DISCRETE_WEIGHTS,
            )
        return context.with_provider(provider), strata

    @ignore_float_errors
    def plan_scores(
        self, context: AnalysisContext, planned: PlannedMetric, center: float
    ) -> Scores:
        """Return each row's standardized residual from its stratum's linear fit.

        `planned` is a mean of pseudo-values, near `center`. Standardizing gives a segment of small
        predictions the same chance as one of large predictions. In a stratum far above the size
        trend, the residual is from that trend.
        """
        assert planned.pseudo_value is not None
        # A weight explains no bias. Without a size trend, a segment that alone has one value of
        # the weight would have no reference.
        is_confounded = self.has_discrete_weight and planned.metric.kind != "sums"
        if self.without_weight and (planned.metric.target is not None or is_confounded):
            return self.without_weight.plan_scores(context, planned, center)
        columns = [pl.lit(1.0), *self.covariates, planned.pseudo_value - center]
        nodes, weights = [(), *((wrap_input(x),) for x in columns[1:])], planned.total_weight.term
        specs = {
            (i, j): build_sum(weights.with_factors(*nodes[i], *nodes[j]))
            for i, j in combinations_with_replacement(range(len(columns)), 2)
        }
        trend = SizeTrend(planned.exact or planned, self.log_sizes)
        request = AggregateRequest(
            (*specs.values(), planned.row_count, *trend.specs), self.grouping
        )
        state = context.get_aggregates(request)
        products = np.zeros((state.table.height, len(columns), len(columns)))
        for (i, j), spec in specs.items():
            products[:, i, j] = products[:, j, i] = state.arrays[spec.key]
        sign = -1 if planned.metric.definition.best == "high" else 1
        if self.without_weight and np.isfinite(products).all():
            keys = state.table.select(self.without_weight.grouping.key_names)
            row_counts = state.arrays[planned.row_count.key]
            # Exposure lowers the loss. A loss that rises with the weight belongs to a segment.
            if sign * _compute_weight_statistic(products, row_counts, keys) > _MAX_WEIGHT_STATISTIC:
                return self.without_weight.plan_scores(context, planned, center)
        design, moments = products[:, :-1, :-1], products[:, :-1, -1]
        slopes = np.matvec(np.linalg.pinv(design, rtol=1e-12, hermitian=True), moments)
        squares = products[:, -1, -1] - np.vecdot(slopes, moments)
        is_varying = squares > _MIN_RELATIVE_VARIANCE * products[:, -1, -1]
        factors = np.where(is_varying, np.sqrt(products[:, 0, 0] / squares), 0.0)
        residual = columns[-1]
        for column, values in zip(columns, slopes.T, strict=False):
            residual -= state.gather_values(values) * column
        score, excess = residual * state.gather_values(sign * factors), trend.compute_excess(state)
        if excess.values.any():
            score += state.gather_values(np.nan_to_num(excess.values / excess.row_deviations))
        name = compute_key("score", planned.formula)
        stages = [{GROUP_INDEX: state.build_group_index(self.grouping)}]
        scores = plan_column_mean(planned, pl.col(name))
        metric = _SCORE if planned.metric.target is None else _SIGNED_SCORE
        return Scores(score.alias(name), stages, replace(scores, metric=metric), self)

    @ignore_float_errors
    def compare_segment(
        self, context: AnalysisContext, metric: Metric, is_inside: pl.Expr
    ) -> dict[str, Any]:
        """Return `compare_inside`, with the other rows weighted to the segment's strata.

        Rows in a stratum with too few other rows are their own reference, unless the stratum is
        far above the size trend. The result is empty if the other rows contradict that trend.
        """
        (model,) = context.roles.models.values()
        planned = context.builder.plan_metric(metric, model)
        weights, trend = planned.total_weight.term, SizeTrend(planned, self.log_sizes)
        inside, outside = (weights.with_condition(wrap_input(x)) for x in (is_inside, ~is_inside))
        specs = tuple(map(build_sum, (inside, outside, Term(outside.conditions))))
        request = AggregateRequest((*specs, *trend.specs), self.grouping)
        state = context.get_aggregates(request)
        inside_weights, outside_weights, outside_counts = (state.arrays[s.key] for s in specs)
        is_matched = outside_counts >= _MIN_MATCHING_ROWS
        factors = pl.Series(
            np.r_[np.where(is_matched, inside_weights / outside_weights, 0), is_matched]
        )
        index = state.build_group_index(self.grouping) + is_inside.cast(pl.Int64) * len(is_matched)
        matched = context.multiply_weights(map_indices(factors, index).alias("§match"))
        row, excess = compare_inside(matched, is_inside, metric), trend.compute_excess(state)
        shares, is_outlier = inside_weights / inside_weights.sum(), excess.values > 0
        outlier_share, trend_shares = shares[is_outlier].sum(), shares * (is_outlier & ~is_matched)
        enrichment = outlier_share - outside_weights[is_outlier].sum() / outside_weights.sum()
        if enrichment > _MIN_OUTLIER_ENRICHMENT and trend_shares.sum() < outlier_share / 2:
            # The trend raised the segment's scores, but here other rows can test the excess.
            p_value = row.get("q_value")
            if p_value is None or not p_value <= _MAX_MATCHED_P_VALUE:
                return {}
        if row.get("diff") is None and trend_shares.any():
            row |= dict.fromkeys(("diff", "diff_lo", "diff_hi"), 0.0)
        if inside_weights[~is_matched].any() and row.get("diff") is not None:
            matched_share, trend_diff = shares[is_matched].sum(), trend_shares @ excess.values
            half_width = _NORMAL_QUANTILE * np.linalg.norm(trend_shares * excess.standard_errors)
            row["value"] = compare_inside(context, is_inside, metric)["value"]
            for name, sign in (("diff", 0), ("diff_lo", -1), ("diff_hi", 1)):
                if row[name] is not None:
                    row[name] = matched_share * row[name] + trend_diff + sign * half_width
            row["reference_value"] = row["value"] - row["diff"]
            row |= dict.fromkeys(RATIO_COLUMNS)
        return row | {"share": inside_weights.sum() / (inside_weights + outside_weights).sum()}

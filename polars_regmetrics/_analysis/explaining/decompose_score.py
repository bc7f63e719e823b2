"""A score as miscalibration minus discrimination plus uncertainty, by isotonic recalibration."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import polars as pl

from polars_regmetrics import metrics
from polars_regmetrics._analysis.base.context import AnalysisContext, resolve_keys
from polars_regmetrics._analysis.scoring.evaluate import evaluate_groups, merge_model_tables
from polars_regmetrics._core.arrays import Array, ignore_float_errors
from polars_regmetrics._core.columns import Columns, list_columns
from polars_regmetrics._core.errors import InputError
from polars_regmetrics._core.quantile_rule import compute_quantile
from polars_regmetrics._core.roles import PointPrediction
from polars_regmetrics._core.schema import resolve_float
from polars_regmetrics._core.validity import is_valid_row
from polars_regmetrics._definition.metric import Metric, MetricDefinition
from polars_regmetrics._definition.rows import Rows
from polars_regmetrics._engine.binning.histogram import compute_adaptive_bucket
from polars_regmetrics._engine.planning.grouping import GroupKeys, group_by_keys
from polars_regmetrics._engine.planning.plan import AggregateRequest
from polars_regmetrics._engine.planning.planned_rows import PlannedMetric
from polars_regmetrics._engine.state.aggregate_state import GROUP_INDEX, AggregateState
from polars_regmetrics._inference import isotonic

_PARTS = ("miscalibration", "discrimination", "uncertainty")
_RESULT_COLUMNS = ("predicted", "metric", "score", *_PARTS)


def _compute_actual_variance(rows: Rows) -> pl.Expr:
    return rows.var(rows.actual)


_BUCKET_METRICS = frozendict(
    mean=metrics.mean_actual(),
    variance=MetricDefinition(_compute_actual_variance)(),
    score=metrics.mse(),
    weight=metrics.total_weight(),
)


def decompose_score(context: AnalysisContext, metric: Metric, by: Columns) -> pl.DataFrame:
    """See `Audit.decompose_score`."""
    if metric.definition.elicits is None:
        raise InputError(
            f"decompose_score needs a loss that a mean or a quantile minimises, and {metric.name} "
            "is not one. Use mse, a deviance, mae or pinball."
        )
    context.require_rows("decompose_score")
    context.require_actual("decompose_score")
    keys = resolve_keys(context.schema, by, _RESULT_COLUMNS)
    context = context.with_pooled_rows().cache_inputs([], list_columns(by), reads_time=False)
    by_name = {name: context.plan_metric(metric, m) for name, m in context.roles.models.items()}
    specs = tuple(spec for planned in by_name.values() for spec in planned.specs)
    state, tables = context.get_aggregates(AggregateRequest(specs, keys.grouping)), []
    for name, planned in by_name.items():
        table = state.table.select(*state.key_names, score=planned.formula)
        table = table.hstack(_compute_parts(context, planned, state, keys.grouping))
        score, recalibrated, constant = map(pl.col, ("score", "recalibrated", "constant"))
        # Rounding must not make a difference of nested minima negative.
        parts = (score - recalibrated, constant - recalibrated, constant)
        tables.append(
            table.with_columns(
                *(
                    pl.when(score.is_not_null()).then(part.clip(lower_bound=0)).alias(label)
                    for label, part in zip(_PARTS, parts, strict=True)
                ),
                predicted=pl.lit(name),
                metric=pl.lit(metric.name),
            ).select(*state.key_names, *_RESULT_COLUMNS)
        )
    return keys.rename_keys(merge_model_tables(tables))


def _read_sorted_rows(
    context: AnalysisContext, planned: PlannedMetric, state: AggregateState, grouping: GroupKeys
) -> tuple[dict[str, Array], Array, Array]:
    """Return the rows by group and prediction, where each tie begins, and each group's row count.

    A group with a NaN or infinite input has no rows.
    """
    inputs = planned.inputs
    assert inputs is not None and inputs.actual is not None and inputs.point is not None
    columns = {"p": inputs.point.expr, "y": inputs.actual.expr}
    weight = None if inputs.weight is None else inputs.weight.expr
    is_used = is_valid_row(columns.values(), weight)
    columns |= {} if weight is None else {"w": weight}
    columns |= {GROUP_INDEX: state.build_group_index(grouping)} if state.key_names else {}
    frame = context.require_rows("decompose_score").get_rows(columns, is_used)
    if not np.isfinite(frame.sum().row(0)).all():
        is_finite = pl.all_horizontal(pl.all().is_finite()).all()
        frame = frame.filter(is_finite.over(GROUP_INDEX) if state.key_names else is_finite)
    arrays = isotonic.sort_columns(*(column.to_numpy() for column in frame))
    rows, row_counts = dict(zip(frame.columns, arrays, strict=True)), np.array([frame.height])
    if state.key_names:
        groups = rows.pop(GROUP_INDEX).astype(np.min_scalar_type(state.table.height))
        order = groups.argsort(kind="stable")
        rows = {name: values.take(order) for name, values in rows.items()}
        row_counts = np.bincount(groups, minlength=state.table.height)
    predictions = rows.pop("p")
    is_first = np.ones(frame.height, bool)
    is_first[1:] = predictions[1:] != predictions[:-1]
    is_first[(row_counts.cumsum() - row_counts)[row_counts > 0]] = True
    return rows, is_first, row_counts


def _score_columns(rows: pl.DataFrame, metric: Metric, names: Sequence[str]) -> list[Array]:
    """Return `metric` of each of the columns `names` against "y", for each sorted group."""
    weight = "w" if "w" in rows else None
    scores = [metric.build_expression(PointPrediction(name), "y", weight) for name in names]
    if GROUP_INDEX not in rows:
        return [column.to_numpy() for column in rows.lazy().select(scores).collect()]
    table = rows.lazy().group_by(GROUP_INDEX).agg(scores).sort(GROUP_INDEX).collect()
    return [table[name].to_numpy() for name in names]


def _add_groups(rows: pl.DataFrame, sizes: Array) -> pl.DataFrame:
    if len(sizes) == 1:
        return rows
    return rows.with_columns(pl.Series(GROUP_INDEX, np.arange(len(sizes)).repeat(sizes)))


def _score_means(
    rows: dict[str, Array], is_first: Array, sizes: Array, metric: Metric
) -> tuple[Array, Array]:
    """Return the scores of the recalibrated and of the constant prediction, for a mean."""
    bounds, weights = np.r_[0, sizes.cumsum()], rows.get("w")
    fits = [
        isotonic.fit_means(rows["y"][a:b], None if weights is None else weights[a:b], is_first[a:b])
        for a, b in pairwise(bounds)
    ]
    means = np.array([np.average(values, weights=each) for values, each in fits])
    block_counts = np.array([len(values) for values, _ in fits])
    blocks = pl.DataFrame(
        dict(zip("yw", map(np.concatenate, zip(*fits, strict=True)), strict=True))
    )
    # A Bregman loss splits exactly into the parts within and between blocks. This form never
    # scores a block's own mean, which a deviance rules out where that is 0.
    constant, between = (
        _score_columns(
            _add_groups(frame, counts).with_columns(
                constant=means[0] if len(means) == 1 else pl.Series(means.repeat(counts))
            ),
            metric,
            ["constant"],
        )[0]
        for frame, counts in ((pl.DataFrame(rows), sizes), (blocks, block_counts))
    )
    is_constant = np.maximum.reduceat(rows["y"], bounds[:-1]) == np.minimum.reduceat(
        rows["y"], bounds[:-1]
    )
    return np.where(is_constant, 0.0, constant - between), np.where(is_constant, 0.0, constant)


def _score_quantiles(
    rows: dict[str, Array], is_first: Array, sizes: Array, metric: Metric, level: float
) -> tuple[Array, Array]:
    """Return the result of `_score_means` for the quantile at `level`."""
    fit = isotonic.fit_quantiles(rows["y"], rows.get("w"), is_first, sizes.cumsum() - sizes, level)
    frame, y = _add_groups(pl.DataFrame(rows), sizes), pl.col("y")
    constant = (
        compute_quantile(y, pl.col("w"), level)
        if "w" in rows
        else y.quantile(level, "equiprobable")
    )
    frame = frame.with_columns(
        fit=fit, constant=constant.over(GROUP_INDEX) if len(sizes) > 1 else constant
    )
    recalibrated, uncertainty = _score_columns(frame, metric, ["fit", "constant"])
    return recalibrated, uncertainty


@ignore_float_errors
def _compute_parts(
    context: AnalysisContext, planned: PlannedMetric, state: AggregateState, grouping: GroupKeys
) -> pl.DataFrame:
    """Return each group's scores of the `recalibrated` and of the best `constant` prediction."""
    metric, scores = planned.metric, np.full((2, state.table.height), np.nan)
    rows, is_first, row_counts = _read_sorted_rows(context, planned, state, grouping)
    if (has_rows := row_counts > 0).any():
        assert metric.definition.elicits is not None
        level, sizes = metric.definition.elicits(**metric.parameters), row_counts[has_rows]
        scores[:, has_rows] = (
            _score_means(rows, is_first, sizes, metric)
            if level == "mean"
            else _score_quantiles(rows, is_first, sizes, metric, level)
        )
    return pl.DataFrame({"recalibrated": scores[0], "constant": scores[1]})


def estimate_mse_parts(context: AnalysisContext) -> pl.DataFrame:
    """Return `decompose_score` of the MSE in bounded memory, with near predictions as ties."""
    context, points = context.with_pooled_rows(), context.roles.point_columns

    def estimate_parts(name: str) -> tuple[object, ...]:
        own = context.with_models({name: PointPrediction(points[name])})
        prediction = resolve_float(context.schema, points[name])
        sample = context.provider.get_sample([prediction]).to_series()
        grouping = group_by_keys(bucket=compute_adaptive_bucket(prediction, sample))
        cells = evaluate_groups(own, grouping, _BUCKET_METRICS, None).filter(pl.col("n") > 0)
        mean, variance, score, weights = cells[list(_BUCKET_METRICS)].to_numpy().T
        center = np.average(mean, weights=weights)
        fit, block_weights = isotonic.fit_means(mean, weights, np.ones(len(mean), bool))
        discrimination = np.average((fit - center) ** 2, weights=block_weights)
        score, uncertainty = np.average([score, variance + (mean - center) ** 2], 1, weights)
        miscalibration = max(score - uncertainty + discrimination, 0.0)
        return name, "mse", score, miscalibration, discrimination, uncertainty

    return pl.DataFrame(context.map_tasks(estimate_parts, points), _RESULT_COLUMNS, orient="row")

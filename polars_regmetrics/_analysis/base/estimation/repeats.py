"""Rows that score one observation several times, as repeated cross-validation does."""

from dataclasses import replace
from functools import partial

import numpy as np
import polars as pl

from polars_regmetrics._analysis.base.context import AnalysisContext
from polars_regmetrics._analysis.base.estimation.dependence import MIN_SERIES_COUNT, DependenceModel
from polars_regmetrics._core.columns import combine_columns, to_expr
from polars_regmetrics._core.errors import InputError, format_names
from polars_regmetrics._core.schema import resolve_float
from polars_regmetrics._engine.planning.grouping import SamplingUnitKey, group_by_columns
from polars_regmetrics._engine.planning.plan import AggregateRequest
from polars_regmetrics._engine.planning.specs import ROW_COUNT
from polars_regmetrics._engine.source import SAMPLE_ROW_COUNT
from polars_regmetrics._engine.state.cells import REPEAT_PREFIX


def _list_pairs(rows: pl.DataFrame) -> pl.DataFrame:
    """Return each `value` with the `previous` one of its `id`."""
    pairs = rows.drop_nulls().drop_nans("value").sort("id", maintain_order=True)
    return pairs.with_columns(previous=pl.col("value").shift()).filter(id=pl.col("id").shift())


def _are_alike(pairs: pl.DataFrame, *, is_actual: bool) -> bool:
    """Return whether the values of an id are equal or, for errors, correlated by over 0.75."""
    values, previous = pairs["value", "previous"].to_numpy().T
    if is_actual:
        return bool(np.array_equal(values, previous) and np.ptp(values) > 0)
    # Medians keep one id with large errors from making all look alike.
    others = np.roll(previous, len(previous) // 2)
    return bool(2 * np.median(abs(values - previous)) < np.median(abs(values - others)))


def _is_repeated(context: AnalysisContext, value: pl.Expr, sample: pl.DataFrame, name: str) -> bool:
    rows, is_actual = (
        sample.select(id=to_expr(name), value="§value"),
        context.roles.actual is not None,
    )
    pairs = _list_pairs(rows)
    if pairs.height >= MIN_SERIES_COUNT and not _are_alike(pairs, is_actual=is_actual):
        return False
    if sample.height == SAMPLE_ROW_COUNT and 2 * pairs.height < rows.height:
        # Repeats are usually stacked, so the first rows have each id once.
        ids = rows["id"].drop_nulls().unique(maintain_order=True).head(MIN_SERIES_COUNT**2)
        columns, is_probed = (
            {"id": to_expr(name), "value": value},
            to_expr(name).is_in(ids.implode()),
        )
        pairs = _list_pairs(rows := context.require_rows("An id").get_rows(columns, is_probed))
    is_recurring = 3 * pairs.height >= rows.height and pairs["id"].n_unique() >= MIN_SERIES_COUNT
    return is_recurring and _are_alike(pairs, is_actual=is_actual)


def _detect_repeated_id(context: AnalysisContext) -> str | None:
    if not context.provider.has_rows:
        return next((name for name in context.schema if name.startswith(REPEAT_PREFIX)), None)
    if not (names := context.series_candidates):
        return None
    roles = context.roles
    column = next(iter(roles.models.values())).columns[0] if roles.actual is None else roles.actual
    value = resolve_float(context.schema, column)
    sample = context.provider.get_sample([*map(to_expr, names), value.alias("§value")])
    # A label, such as a class of the actual, has fewer values than each of them has rows.
    ids = (name for name in names if sample[name].n_unique() ** 2 >= sample.height)
    return next(filter(partial(_is_repeated, context, value, sample), ids), None)


def find_repeated_id(context: AnalysisContext) -> str | None:
    """Return the column of an id that recurs with one actual, or with much the same error."""
    name = context.get_memoized("repeated id", partial(_detect_repeated_id, context))
    return name if name in context.schema else None


def count_repeats(context: AnalysisContext) -> float:
    """Return how often each observation is scored, or 1 if nothing tells."""
    roles = context.roles
    if roles.saved is not None:
        return roles.saved.repeat_count
    key = find_repeated_id(context) if roles.cluster is None else None
    if (column := key or roles.actual) is None:
        return 1
    request = AggregateRequest(grouping=group_by_columns([column]))
    counts = context.get_aggregates(request).arrays[ROW_COUNT.key]
    # Each value of the actual occurs equally often in every repeat.
    return float(counts.mean() if key else np.gcd.reduce(counts.astype(int)))


def add_folds(context: AnalysisContext, dependence: DependenceModel) -> DependenceModel:
    """Return `dependence` with the variance of training, if the folds are named."""
    if not (names := context.roles.fold):
        return dependence
    folds = context.get_aggregates(AggregateRequest(grouping=group_by_columns(names))).table
    fold_count = folds.height / (repeat_count := count_repeats(context))
    if repeat_count == 1 and len(names) > 1:
        fold_count = folds[:, len(names) - 1].n_unique()
    if not fold_count > 1:
        raise InputError(
            f"fold= needs several folds, and each value of {format_names(names)} scores every "
            'row. Name the column of folds too, as in fold=["repeat", "fold"].'
        )
    key = SamplingUnitKey("§fold", combine_columns(names), kind="fold")
    return replace(dependence, clusters=(*dependence.clusters, key), fold_count=fold_count)

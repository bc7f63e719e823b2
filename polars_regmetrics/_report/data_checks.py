"""What in the rows would mislead a reader: excluded groups, pooled models and dominant errors."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import polars as pl

from polars_regmetrics._analysis.base.context import AnalysisContext
from polars_regmetrics._analysis.base.row_selection import RowSelection
from polars_regmetrics._analysis.segments.candidates import MAX_LABEL_COUNT
from polars_regmetrics._core.columns import to_expr
from polars_regmetrics._core.schema import is_label_dtype, resolve_float
from polars_regmetrics._engine.planning.grouping import group_by_keys
from polars_regmetrics._engine.planning.plan import AggregateRequest
from polars_regmetrics._engine.planning.specs import (
    ROW_COUNT,
    Term,
    build_count,
    build_maximum,
    wrap_input,
)

_MODEL_COLUMN_NAME = re.compile(r"(?i)(model|forecaster|method|algorithm|estimator)(.?(name|id))?")
_MIN_OUTLIER_ROWS = 100


class ExcludedGroups(NamedTuple):
    """The `labels` of `column` for which `model` has no prediction at all."""

    model: str
    column: str
    labels: Sequence[str]
    row_count: int


class PooledModels(NamedTuple):
    """A `column` whose values are different models, each with its own rows."""

    column: str
    model_count: int


def find_excluded_groups(rows: RowSelection, min_rows: int) -> list[ExcludedGroups]:
    """Return, for each model that skipped whole groups, the column that describes most of them."""
    if not (models := rows.skipping_models):
        return []
    context = rows.context
    names = [
        name
        for name, dtype in context.schema.items()
        if name not in context.roles.unsegmented_names
        and (is_label_dtype(dtype) or dtype.is_integer())
    ]
    scorable = build_count(wrap_input(rows.is_scorable))
    skipped = {m: build_count(wrap_input(rows.is_scorable & rows.is_skipped[m])) for m in models}
    samples = context.provider.get_sample(list(map(to_expr, names)))
    names = [sample.name for sample in samples if sample.n_unique() <= MAX_LABEL_COUNT]

    def count_labels(name: str) -> pl.DataFrame:
        request = AggregateRequest(
            (scorable, *skipped.values()), group_by_keys(label=to_expr(name))
        )
        return context.get_aggregates(request).table.filter(scorable.column >= min_rows)

    best: dict[str, ExcludedGroups] = {}
    for name, table in zip(names, context.map_tasks(count_labels, names), strict=True):
        for model, count in skipped.items():
            excluded = table.filter(count.column == scorable.column)
            labels = excluded["label"].cast(pl.String).fill_null("null").to_list()
            found = ExcludedGroups(model, name, labels, int(excluded[scorable.key].sum()))
            if labels:
                alternatives = (best.get(model, found), found)
                best[model] = max(alternatives, key=lambda x: (x.row_count, -len(x.labels)))
    return list(best.values())


def list_model_like_columns(schema: pl.Schema) -> list[str]:
    """Return the label columns whose name suggests that they identify a model."""
    return [n for n in schema if is_label_dtype(schema[n]) and _MODEL_COLUMN_NAME.fullmatch(n)]


def find_pooled_models(context: AnalysisContext, min_rows: int) -> list[PooledModels]:
    """Return the columns like "model" under whose labels the same rows recur, unlike a car's."""
    roles, found = context.roles, list[PooledModels]()
    if not context.provider.has_rows:
        return found
    # Without actuals, only equal row counts can show that the rows recur.
    fingerprint = (
        ROW_COUNT
        if roles.actual is None
        else build_maximum(Term(factors=(wrap_input(resolve_float(context.schema, roles.actual)),)))
    )
    for name in list_model_like_columns(context.schema):
        request = AggregateRequest((fingerprint,), group_by_keys(label=to_expr(name)))
        table = context.get_aggregates(request).table.drop_nulls("label")
        values = table.filter(ROW_COUNT.column >= min_rows)[fingerprint.key]
        if values.is_duplicated().sum() > len(values) / 2:
            found.append(PooledModels(name, table.height))
    return found


def find_dominant_errors(diagnosis: pl.DataFrame) -> pl.DataFrame:
    """Return the models for which one row carries over half of the squared error, as `share`."""
    share = pl.col("max_ae") ** 2 / (pl.col("n") * pl.col("mse"))
    table = diagnosis.with_columns(share=share.fill_nan(0))
    return table.filter(pl.col("share") > 0.5, pl.col("n") >= _MIN_OUTLIER_ROWS)

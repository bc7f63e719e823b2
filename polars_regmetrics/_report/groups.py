"""The groups of rows that must not be pooled, each of which gets its own report."""

import polars as pl

from polars_regmetrics._analysis.base.context import AnalysisContext
from polars_regmetrics._core.columns import to_expr
from polars_regmetrics._core.errors import InputError
from polars_regmetrics._core.schema import is_label_dtype, resolve_column, resolve_float
from polars_regmetrics._engine.binning.sql import format_literal, format_time
from polars_regmetrics._engine.planning.grouping import group_by_keys
from polars_regmetrics._engine.planning.plan import AggregateRequest
from polars_regmetrics._engine.planning.specs import (
    ROW_COUNT,
    Term,
    build_count,
    build_sum,
    wrap_input,
)

MAX_GROUP_COUNT = 12

_MAX_DEFAULT_GROUP_COUNT = 8
_MIN_SCALE_RATIO = 10


def find_separating_column(context: AnalysisContext) -> str | None:
    """Return a column whose few labels differ tenfold in scale, and in the models they have."""
    roles, schema = context.roles, context.schema
    if roles.actual is None or not context.provider.has_rows:
        return None
    actual = resolve_float(schema, roles.actual)
    size = build_sum(Term(factors=(wrap_input(pl.when(actual.is_finite()).then(actual.abs())),)))
    scorable = build_count(wrap_input(actual.is_finite().fill_null(False)))
    counts = [
        build_count(wrap_input(resolve_float(schema, model.required_columns[0]).is_not_null()))
        for model in roles.models.values()
    ]

    def compute_scale_ratio(name: str) -> float:
        request = AggregateRequest((size, scorable, *counts), group_by_keys(label=to_expr(name)))
        table = context.get_aggregates(request).table.filter(scorable.column > 0)
        is_covered = [(table[count.key] > 0).to_list() for count in counts]
        covered_sets = {tuple(labels) for labels in is_covered if any(labels)}
        if table.height > _MAX_DEFAULT_GROUP_COUNT or len(covered_sets) < 2:
            return 0.0
        scale = size.column / scorable.column
        return float(table.select((scale.max() / scale.min()).fill_nan(0)).item())

    labels = [to_expr(name) for name, dtype in schema.items() if is_label_dtype(dtype)]
    samples = list(context.provider.get_sample(labels)) if labels else []
    names = [each.name for each in samples if each.n_unique() <= _MAX_DEFAULT_GROUP_COUNT]
    ratios = dict(zip(names, context.map_tasks(compute_scale_ratio, names), strict=True))
    best = max(ratios, key=ratios.__getitem__, default=None)
    return best if best is not None and ratios[best] >= _MIN_SCALE_RATIO else None


def list_groups(context: AnalysisContext, by: str) -> dict[str, str]:
    """Return the SQL of each label of the column `by`, the label with the most rows first."""
    dtype = resolve_column(context.schema, by)[1]
    table = context.get_aggregates(AggregateRequest((ROW_COUNT,), group_by_keys(label=to_expr(by))))
    labels = table.table.sort(ROW_COUNT.column, descending=True, maintain_order=True)["label"]
    if len(labels) > MAX_GROUP_COUNT:
        raise InputError(
            f'by="{by}" has {len(labels):,} labels, and the limit is {MAX_GROUP_COUNT}. Pass it '
            "as segments instead, or report on some labels with select_rows."
        )
    name = format_time(by, dtype)
    return {
        f"{by} is null" if label is None else f"{by} = {label}": (
            f"{name} IS NULL" if label is None else f"{name} = {format_literal(label)}"
        )
        for label in labels
    }

"""Metrics by group and model."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import polars as pl
lazy import numpy as np

from polars_regmetrics._analysis.base.averaging import pool_single_steps
from polars_regmetrics._analysis.base.context import AnalysisContext, resolve_keys
from polars_regmetrics._core.arrays import build_nullable_series
from polars_regmetrics._core.columns import Column, Columns, to_expr
from polars_regmetrics._core.errors import InputError
from polars_regmetrics._core.roles import QuantileForecast
from polars_regmetrics._definition.metric import Metric
from polars_regmetrics._engine.planning.grouping import Grouping, GroupingSets
from polars_regmetrics._engine.planning.plan import AggregateRequest
from polars_regmetrics._engine.planning.planned_rows import PlannedMetric
from polars_regmetrics._engine.planning.specs import AggregateSpec, Sum
from polars_regmetrics._engine.state.aggregate_state import AggregateState
lazy from polars_regmetrics._analysis.base.estimation import sampling
lazy from polars_regmetrics._analysis.base.estimation.intervals import (
    check_confidence_level,
    compute_target_p_values,
)

COUNT_COLUMNS = ("n", "n_missing", "n_unpredicted")
INTERVAL_SUFFIXES = ("", "_lo", "_hi")


def list_result_columns(
    metrics: Iterable[str], ci: float | None, other_columns: Iterable[str] = ()
) -> list[str]:
    """Return `other_columns` and the columns of `evaluate` after its keys, which must differ."""
    suffixes = [""] if ci is None else INTERVAL_SUFFIXES
    names = [
        *other_columns,
        "predicted",
        *COUNT_COLUMNS,
        *(m + s for m in metrics for s in suffixes),
    ]
    if len(set(names)) < len(names):
        duplicate = next(name for name in names if names.count(name) > 1)
        raise InputError(
            f'The result already has a column "{duplicate}". Give the metric another name.'
        )
    return names


@dataclass(frozen=True, eq=False)
class RowCountSpecs:
    """Nested counts of the rows with a nonzero weight, from all rows down to those `used`."""

    total: Sum
    with_actual: Sum
    predicted: Sum
    used: Sum

    @property
    def specs(self) -> tuple[Sum, ...]:
        """The counts to request."""
        return (self.total, self.with_actual, self.predicted, self.used)

    @cached_property
    def unpredicted(self) -> pl.Expr:
        """The number of rows with an actual but no prediction."""
        return (self.with_actual.column - self.predicted.column).cast(pl.Int64)

    def build_formulas(self) -> list[pl.Expr]:
        """Return the formulas of `COUNT_COLUMNS`."""
        missing = (
            self.total.column - self.used.column - (self.with_actual.column - self.predicted.column)
        )
        return [self.used.column.cast(pl.Int64), missing.cast(pl.Int64), self.unpredicted]


def plan_row_counts(
    context: AnalysisContext,
    name: str,
    predictions: Sequence[Column],
    extras: Sequence[Column] = (),
) -> RowCountSpecs:
    """Return the row counts for the model `name`, given the columns `predictions`."""
    roles = context.roles
    count_rows = partial(context.builder.count_rows, roles.get_scope(name))
    predicted = count_rows(roles.actual, *predictions)
    # An audit of errors cannot tell a missing prediction from a missing actual.
    with_actual = predicted if roles.actual is None else count_rows(roles.actual)
    used = count_rows(roles.actual, roles.weight, *predictions, *extras)
    return RowCountSpecs(count_rows(), with_actual, predicted, used)


def select_values(label: str) -> dict[str, pl.Expr]:
    """Return the column `label` and its interval, named `value`, `value_lo` and `value_hi`."""
    return {f"value{suffix}": to_expr(label + suffix) for suffix in INTERVAL_SUFFIXES}


def combine_model_tables(
    context: AnalysisContext, names: Collection[str], build_table: Callable[[str], pl.DataFrame]
) -> pl.DataFrame:
    """Return the tables of the models in `names`, concatenated, with a column `predicted`."""
    tables = zip(names, context.map_tasks(build_table, names), strict=True)
    return pl.concat(table.select(pl.lit(n).alias("predicted"), pl.all()) for n, table in tables)


def merge_model_tables(tables: Sequence[pl.DataFrame]) -> pl.DataFrame:
    """Interleave `tables`, one for each model, so that the rows of a group are adjacent."""
    if len(tables) == 1:
        return tables[0]
    order = np.arange(len(tables) * tables[0].height).reshape(len(tables), -1).T.ravel()
    return pl.concat(tables, rechunk=True)[order]


def _plan_model(
    context: AnalysisContext, name: str, metrics: Mapping[str, Metric], *, counts_any_null: bool
) -> tuple[dict[str, PlannedMetric], RowCountSpecs]:
    builder, model = context.builder, context.roles.models[name]
    metrics = {label: m for label, m in metrics.items() if name in context.list_scorable_models(m)}
    planned = {label: context.plan_metric(metric, model) for label, metric in metrics.items()}
    by_metric = [builder.list_model_columns(metric, model) for metric in metrics.values()]
    predictions = [column for columns in by_metric for column in columns]
    if isinstance(model, QuantileForecast) and not counts_any_null:
        optional = {str(model.columns_by_level[level]) for level in model.optional_levels}
        optional -= set.intersection(*({*map(str, columns)} for columns in by_metric or [[]]))
        predictions = [column for column in predictions if str(column) not in optional]
    extras = [builder.resolve_extra_columns(metric, model) for metric in metrics.values()] or [{}]
    counted_extras = [
        column
        for columns in extras
        for key, column in columns.items()
        if counts_any_null or all(key in other for other in extras)
    ]
    return planned, plan_row_counts(
        context, name, predictions or model.required_columns, counted_extras
    )


class _Evaluation(NamedTuple):
    """For each model, its planned metrics and the formulas of its result columns."""

    metrics: Sequence[Mapping[str, PlannedMetric]]
    formulas: Sequence[Sequence[pl.Expr]]
    shared_inputs: Mapping[str, Sequence[str]] | None
    """Where the models' formulas differ only in their inputs, the result of `_match_inputs`."""
    specs: tuple[AggregateSpec, ...]


def _plan_evaluation(
    context: AnalysisContext, metrics: Mapping[str, Metric], *, counts_any_null: bool
) -> _Evaluation:
    models = [
        _plan_model(context, name, metrics, counts_any_null=counts_any_null)
        for name in context.roles.models
    ]
    planned, counts = zip(*models, strict=True)
    specs: list[AggregateSpec] = [*context.builder.weight_checks]
    specs += (spec for by_label in planned for each in by_label.values() for spec in each.specs)
    specs += (spec for each in counts for spec in each.specs)
    formulas, null = [], pl.lit(None, pl.Float64)
    for name, (by_label, model_counts) in zip(context.roles.models, models, strict=True):
        values = (by_label[label].formula if label in by_label else null for label in metrics)
        columns = [pl.lit(name), *model_counts.build_formulas(), *values]
        labels = ["predicted", *COUNT_COLUMNS, *metrics]
        formulas.append([x.alias(label) for x, label in zip(columns, labels, strict=True)])
        series_count = context.plan_series_count(model_counts.used)
        specs += series_count
        formulas[-1] += series_count.values()
    is_uniform = len(formulas) > 1 and not (
        context.roles.forecasts or context.roles.sample_forecasts
    )
    shared_inputs = _match_inputs(formulas) if is_uniform else None
    return _Evaluation(planned, formulas, shared_inputs, tuple(dict.fromkeys(specs)))


def _match_inputs(formulas: Sequence[Sequence[pl.Expr]]) -> dict[str, list[str]] | None:
    """Return each input of the first model's `formulas` with every model's counterpart, or None."""
    roots = [[name for x in each for name in x.meta.root_names()] for each in formulas]
    if len(set(map(len, roots))) > 1:
        return None
    rows = set(zip(*roots, strict=True))
    matched = {row[0]: list(row) for row in rows}
    return matched if len(matched) == len(rows) else None


def evaluate_groups(
    context: AnalysisContext,
    grouping: Grouping,
    metrics: Mapping[str, Metric],
    ci: float | None,
    *,
    counts_any_null: bool = False,
    has_p_values: bool = False,
) -> pl.DataFrame:
    """Return the table of `evaluate` for any `grouping`, with its internal key names.

    A null in another column, such as a scale, counts in `n_missing` if every metric needs that
    column or, with `counts_any_null`, if any does. With `ci`, `has_p_values` adds `<metric>_p`
    for each metric that has a best value, which tests that it equals that value.
    """
    # Pseudo-values belong to one grouping, and sums by series can be as large as the table.
    if (
        ci
        and isinstance(grouping, GroupingSets)
        and (context.roles.backtest.series or any(m.kind != "sums" for m in metrics.values()))
    ):
        evaluate_set = partial(evaluate_groups, context, metrics=metrics, ci=ci)
        return pl.concat(context.map_tasks(evaluate_set, grouping.split_sets()))
    context = pool_single_steps(context, grouping)
    plan = partial(_plan_evaluation, context, metrics, counts_any_null=counts_any_null)
    evaluation = context.builder.get_memoized(metrics.values(), (*metrics, counts_any_null), plan)
    if ci is None:
        state = context.get_aggregates(AggregateRequest(evaluation.specs, grouping))
        return _build_table(context.roles.models, state, evaluation)
    check_confidence_level(ci)
    context, dependence = sampling.prepare_inference(context, metrics.values(), grouping)
    all_planned = [planned for by_label in evaluation.metrics for planned in by_label.values()]
    sampled, intervals = sampling.estimate_intervals(
        context, dependence, grouping, all_planned, evaluation.specs, ci
    )
    table = _build_table(context.roles.models, sampled.state, evaluation)
    unknown = np.full(sampled.state.table.height, np.nan)
    for label, metric in metrics.items():
        by_model = [by_label.get(label) for by_label in evaluation.metrics]
        bounds = [(p and intervals.get(p)) or (unknown, unknown) for p in by_model]
        arrays = dict(zip(("lo", "hi"), zip(*bounds, strict=True), strict=True))
        if has_p_values and metric.target is not None:
            arrays["p"] = tuple(
                compute_target_p_values(sampled, dependence.plan_estimate(p))
                if p in intervals and not p.needs_linearization
                else unknown
                for p in by_model
            )
        for index, (suffix, values) in enumerate(arrays.items(), table.get_column_index(label) + 1):
            column = build_nullable_series(f"{label}_{suffix}", np.column_stack(values).ravel())
            table.insert_column(index, column)
    return table


def _build_table(
    names: Collection[str], state: AggregateState, evaluation: _Evaluation
) -> pl.DataFrame:
    table, keys = state.table, list(map(pl.col, state.key_names))
    if evaluation.shared_inputs is None:
        return merge_model_tables([table.select_seq(*keys, *x) for x in evaluation.formulas])
    # Polars plans each formula anew, so the models are stacked and the formulas run once.
    groups, models = np.indices((table.height, len(names)), np.uint32).reshape(2, -1)
    inputs = evaluation.shared_inputs.items()
    stacked = pl.DataFrame(
        [pl.concat(map(table.get_column, columns), rechunk=True).alias(n) for n, columns in inputs]
    )
    labels = [
        *(table[key][groups] for key in state.key_names),
        pl.Series("predicted", list(names))[models],
    ]
    values = stacked[models * np.uint32(table.height) + groups].select_seq(
        evaluation.formulas[0][1:]
    )
    return pl.DataFrame([*labels, *values])


def evaluate_metrics(
    context: AnalysisContext,
    by: Columns,
    metrics: Mapping[str, Metric],
    ci: float | None,
    *,
    has_p_values: bool = False,
) -> pl.DataFrame:
    """See `Audit.evaluate`."""
    keys = resolve_keys(context.schema, by, list_result_columns(metrics, ci))
    table = evaluate_groups(context, keys.grouping, metrics, ci, has_p_values=has_p_values)
    return keys.rename_keys(table)

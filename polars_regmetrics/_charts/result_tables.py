"""Checks the result table that a chart was given, and brings it into the form that is drawn."""

from collections.abc import Collection, Sequence
from contextlib import suppress

import polars as pl

from polars_regmetrics._charts.formatting import list_key_names
from polars_regmetrics._charts.table_charts import select_values
from polars_regmetrics._core.columns import to_expr
from polars_regmetrics._core.errors import InputError, format_names
from polars_regmetrics._definition.metric import Metric
from polars_regmetrics._definition.naming import MetricLike, resolve_metric

# The keys that the charts draw themselves, and the columns that only describe one.
_DRAWN_KEYS = frozenset(
    {"period", "partial", "split", "baseline", "rank", "bin", "kind", "start", "end"}
    | {"segment", "where", "columns", "column", "complement", "description"}
)


def join_labels(table: pl.DataFrame, names: Sequence[str]) -> pl.Series:
    """Return the values of the columns `names` as one text for each row."""
    rows = table.select(map(to_expr, names)).iter_rows()
    labels = [", ".join("null" if x is None else str(x) for x in row) for row in rows]
    return pl.Series(labels, dtype=pl.String)


def check_result(table: object, source: str, names: Collection[str]) -> pl.DataFrame:
    """Return `table`, which must have `predicted` and the columns `names`, as `source` does."""
    if not isinstance(table, pl.DataFrame | pl.LazyFrame):
        raise InputError(
            f"audit has type {type(table).__name__}, expected an Audit or a Polars table such as "
            f"{source}."
        )
    table = table.lazy().collect()
    if missing := [name for name in ("predicted", *names) if name not in table]:
        raise InputError(
            f"The table lacks {format_names(missing)}. Pass {source} or an audit, or draw any "
            "table with metric_chart."
        )
    return table


def list_group_keys(table: pl.DataFrame) -> list[str]:
    """Return the keys that `by=` gave a result."""
    return [name for name in list_key_names(table) if name not in _DRAWN_KEYS]


def fold_groups(table: pl.DataFrame) -> pl.DataFrame:
    """Return `table` with a label in `predicted` for each model and group, which is one series."""
    if not (names := list_group_keys(table)):
        return table
    return table.with_columns(predicted=join_labels(table, ["predicted", *names])).drop(names)


def _find_metric(name: str) -> Metric:
    with suppress(InputError):
        return resolve_metric(name)
    return Metric(resolve_metric("mae").definition, {}, name)  # An alias is drawn as a plain loss.


def select_metric(table: pl.DataFrame, metric: MetricLike | None) -> tuple[pl.DataFrame, Metric]:
    """Return the rows of `metric`, by default the table's only or first one, and that metric."""
    if "metric" in table:
        names = table["metric"].unique(maintain_order=True).to_list()
    elif "n_unpredicted" in table:
        names = table.columns[table.get_column_index("n_unpredicted") + 1 :]
    else:
        names = [c.name for c in table.drop(list_key_names(table)) if c.dtype.is_float()]
    if metric is None and "metric" in table and len(names) > 1:
        raise InputError(f"The table has the metrics {format_names(names)}. Name one in metric=.")
    metric = next(iter(names), "value") if metric is None else metric
    resolved = _find_metric(metric) if isinstance(metric, str) else resolve_metric(metric)
    name = metric if isinstance(metric, str) and metric in names else resolved.name
    # A table of the page has the `value` of a metric that it does not name.
    if names and name not in names and ("metric" in table or "value" not in table):
        raise InputError(f'metric is "{name}", but the table has {format_names(names)}. Use one.')
    if "metric" in table:
        return table.filter(metric=pl.lit(name)), resolved
    return table.with_columns(**select_values(table, name)), resolved


def label_segments(table: pl.DataFrame, by: object) -> pl.DataFrame:
    """Return a result of `segments` or of `evaluate` with each row's label in `segment`."""
    if "segment" not in table or "where" not in table:
        names = table.columns[: table.get_column_index("predicted")]
        return table.with_columns(segment=join_labels(table, names or ["predicted"]))
    if "columns" in table and isinstance(by, str):
        table = table.filter(pl.col("columns").list.join(" & ") == by)
    if "columns" not in table or table["columns"].explode(empty_as_null=False).n_unique() != 1:
        return table
    label = pl.col("segment").str.strip_prefix(pl.col("columns").list.first() + " ")
    return table.with_columns(label.str.strip_prefix("= "))


def add_baseline(table: pl.DataFrame, metric: Metric) -> pl.DataFrame:
    """Return a comparison with a row for its baseline, in order. Values alone stay as they are."""
    if "against" in table and table.height > 1:  # The page's leaderboard.
        return table.with_columns(pl.col("diff").fill_null(0), baseline="against")
    if {"split", "segment", "period"} & {*table.columns} or (
        "baseline" in table and table["baseline"].n_unique() > 1
    ):
        raise InputError("The table does not compare models once. Pass one result of compare.")
    if "baseline" not in table or list_group_keys(table):
        return fold_groups(table)
    baseline = table.head(1).select(
        "baseline", predicted="baseline", value="baseline_value", diff=0.0
    )
    table = pl.concat([baseline, table], how="diagonal")
    return table.sort(metric.to_loss(pl.col("value")), nulls_last=True, maintain_order=True)


def add_change_totals(table: pl.DataFrame) -> pl.DataFrame:
    """Return `decompose_change` of each model's split that moved most, with its overall change."""
    names, change = list_group_keys(table), (pl.col("mix_effect") + pl.col("rate_effect")).sum()
    table = table.with_columns(
        column=pl.lit(", ".join(names)),
        segment=join_labels(table, names) if names else pl.lit("all"),
        overall_reference_value=0.0,
        overall_value=change.over("predicted", "split"),
        overall_mix_effect=pl.col("mix_effect").sum().over("predicted", "split"),
    )
    largest = pl.col("split").sort_by(pl.col("overall_value").abs()).last().over("predicted")
    return table.filter(pl.col("split").eq_missing(largest))

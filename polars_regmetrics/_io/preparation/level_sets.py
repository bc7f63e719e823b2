"""Finds quantile forecasts whose rows differ in their levels, as a hub's cases and deaths do."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

import polars as pl

from polars_regmetrics._core.columns import to_expr
from polars_regmetrics._core.roles import HORIZON, QuantileForecast, Roles, round_level
from polars_regmetrics._core.schema import is_label_dtype, list_root_columns
from polars_regmetrics._engine.backends.query import ScanQuery
from polars_regmetrics._engine.execution.dataset import Dataset
from polars_regmetrics._engine.source import TableSource

_SET = "§level set"


def resolve_level_sets(source: TableSource, roles: Roles, client: Any) -> tuple[TableSource, Roles]:
    """Give each forecast with several sets of levels its `presence` column."""
    label_names = [
        name
        for name, dtype in source.schema.items()
        if is_label_dtype(dtype) or name in (*roles.backtest.series, HORIZON)
    ]
    models, columns = dict(roles.models), {}
    for name in _list_partial_models(source, roles, client):
        if source.needs_conversion:
            source = TableSource(source.convert_columns(source.schema.names()))
        model, column = roles.forecasts[name], f"§presence {name}"
        is_accepted, optional = _accept_level_sets(name, model, source.frame.lazy(), label_names)
        if optional:
            columns[column] = pl.when(is_accepted).then(1.0)
            models[name] = replace(model, presence=column, optional_levels=optional)
    if columns:
        source = source.map_frames(lambda frame: frame.with_columns(**columns))
    return source, roles.with_models(models)


def _list_masks(model: QuantileForecast) -> list[pl.Expr]:
    return [to_expr(c).is_not_null().alias(str(q)) for q, c in model.columns_by_level.items()]


def _list_partial_models(source: TableSource, roles: Roles, client: Any) -> list[str]:
    """Return the forecasts that have a row with only some of their levels."""
    if source.needs_conversion:
        columns = [to_expr(c) for model in roles.forecasts.values() for c in model.columns]
        source = TableSource(source.convert_columns(list_root_columns(source.schema, columns)))
    dataset = Dataset(source, client if source.partitions else None)
    names, inputs = {}, {}
    for index, (name, model) in enumerate(roles.forecasts.items()):
        named = [column for column in model.columns if isinstance(column, str)]
        if len(named) < len(model.columns) or not dataset.is_null_free(named):
            masks, names[str(index)] = _list_masks(model), name
            inputs[str(index)] = pl.sum_horizontal(masks).is_between(1, len(masks) - 1)
    if not inputs:
        return []
    counts = dataset.run_query(ScanQuery(inputs, sums={key: pl.col(key) for key in inputs}))
    return [name for key, name in names.items() if counts[key].item()]


def _has_whole_intervals(levels: Collection[float], all_levels: Collection[float]) -> bool:
    """Return whether `levels` lack nothing of `all_levels` but both ends of some intervals."""
    absent = {level for level in all_levels if level not in levels}
    return all(level != 0.5 and round_level(1 - level) in absent for level in absent)


def _list_labeled_sets(rows: pl.LazyFrame, label_names: Sequence[str]) -> set[int]:
    """Return the level sets that all forecasts of some labels of one column have, and no others."""
    found = set[int]()
    for name in label_names:
        cells = rows.group_by(_SET, label=to_expr(name)).len().collect()
        is_alone = cells.select(pl.col("label").is_unique()).to_series()
        by_set = cells.with_columns(is_alone=is_alone).group_by(_SET)
        # An identifier has a label for each row, which shows nothing.
        table = by_set.agg(is_labeled=pl.col("is_alone").all() & (pl.col("len").mean() >= 2))
        found.update(table.filter("is_labeled")[_SET])
    return found


def _accept_level_sets(
    name: str, model: QuantileForecast, rows: pl.LazyFrame, label_names: Sequence[str]
) -> tuple[pl.Expr, frozenset[float]]:
    """Return whether a row's set of levels is one by design, and the levels that such sets lack."""
    masks, all_levels = _list_masks(model), model.columns_by_level
    code = pl.struct(masks).hash()
    rows = rows.filter(pl.any_horizontal(masks)).with_columns(code.alias(_SET))
    table = rows.group_by(_SET).agg(pl.len(), *(mask.first() for mask in masks)).collect()
    sets = {key: set(compress(all_levels, flags)) for key, _, *flags in table.iter_rows()}
    sets = {key: levels for key, levels in sets.items() if len(levels) > 1}
    accepted = {key for key, levels in sets.items() if _has_whole_intervals(levels, all_levels)}
    if len(accepted) < len(sets):
        accepted |= _list_labeled_sets(rows, label_names) & sets.keys()
    codes = pl.Series(sorted(accepted), dtype=pl.UInt64).implode()
    if count := table.filter(~pl.col(_SET).is_in(codes))["len"].sum():
        logging.getLogger("polars_regmetrics").warning(
            '%s forecasts of "%s" lack some of its %d levels, such as one end of an interval, so '
            "wis counts them as unpredicted.",
            f"{count:,}",
            name,
            len(all_levels),
        )
    optional = frozenset(q for key in accepted for q in all_levels.keys() - sets[key])
    return code.is_in(codes), optional

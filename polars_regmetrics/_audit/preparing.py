"""From the table that `audit` opened to the wide table and its roles."""

from dataclasses import dataclass, replace
from typing import Any

import polars as pl

from polars_regmetrics._audit import arguments
from polars_regmetrics._audit.opening import TableOpener
from polars_regmetrics._core.quantile_names import HUB_LEVEL, HUB_TYPE
from polars_regmetrics._core.roles import Roles
from polars_regmetrics._core.schema import is_label_dtype, resolve_names
from polars_regmetrics._engine.source import TableSource
from polars_regmetrics._io.sources import convert_text_dates
lazy from polars_regmetrics._io.preparation import tables
lazy from polars_regmetrics._io.preparation.backtests import HistorySource
lazy from polars_regmetrics._io.preparation.level_sets import resolve_level_sets
lazy from polars_regmetrics._io.preparation.long_rows import LongLayout


@dataclass(frozen=True)
class TablePreparer:
    """The arguments of `audit` that turn a source into the table to analyze."""

    opener: TableOpener
    history: "HistorySource | None"  # noqa: UP037 - A dataclass would resolve the lazy import.
    average: str | None
    interval_level: float | None
    is_independent: bool
    detects_series: bool
    client: Any

    def __call__(self, source: TableSource) -> tuple[TableSource, Roles]:
        opener, columns = self.opener, self.opener.columns
        own_names = set(source.schema) - {*arguments.list_names(columns.actual)}
        layout = self._resolve_layout(source)
        source = opener.extend_table(source, is_long=layout is not None)
        time_names = arguments.list_names(columns.time, columns.cutoff)
        if self.history or columns.cutoff is not None:
            source = convert_text_dates(source, source.schema)
        elif time_names:
            source = convert_text_dates(source, time_names)
        entries = arguments.exclude_names(columns.entries, opener.list_added_names() - own_names)
        has_quantiles = columns.actual is not None and (
            layout is None or layout.index_names == [layout.model]
        )
        roles = Roles(
            actual=columns.actual,
            models=arguments.resolve_models(
                source.schema, entries, self.interval_level, has_quantiles=has_quantiles
            ),
            weight=columns.weight,
            cluster=arguments.resolve_cluster(source.schema, columns.cluster),
            fold=resolve_names(source.schema, "fold", columns.fold),
            time=columns.time,
            is_independent=self.is_independent,
            detects_series=self.detects_series,
            backtest=arguments.resolve_backtest(
                source.schema, columns.series, columns.cutoff, self.average
            ),
        )
        roles.validate_columns(source.schema)
        if layout or self.history or roles.backtest.window_names or roles.sample_forecasts:
            keys = resolve_names(source.schema, "keys", columns.keys)
            layout = layout and replace(layout, keys=keys)
            source, roles = tables.prepare_table(source, roles, layout, keys, self.history)
        return (
            resolve_level_sets(source, roles, self.client) if roles.forecasts else (source, roles)
        )

    def _resolve_layout(self, source: TableSource) -> LongLayout | None:
        """Return the layout of a long table. A hubverse file is one without any argument."""
        columns, schema = self.opener.columns, source.schema
        has_type = HUB_TYPE in schema and is_label_dtype(schema[HUB_TYPE])
        is_hub = has_type and HUB_LEVEL in schema and columns.actual is not None
        if not (columns.is_long or is_hub):
            return None
        schema = pl.Schema({**self.opener.list_array_dtypes(), **schema})
        names = {n: arguments.resolve_name(schema, n, c) for n, c in columns.long_index.items()}
        has_levels = bool(names["quantile_level"] or names["sample_id"])
        if is_hub and not has_levels:
            rows = source.convert_columns([HUB_TYPE]).lazy()
            kinds = set(rows.select(pl.col(HUB_TYPE).unique()).collect().to_series())
            has_samples = "sample" in kinds and "quantile" not in kinds
            names["sample_id" if has_samples else "quantile_level"] = HUB_LEVEL
        return LongLayout(
            **names,
            keys=(),
            is_joined=self.opener.has_actuals,
            output_type=HUB_TYPE if is_hub or (has_type and has_levels) else None,
        )

"""Merges the cells of several states under one numbering of their terms."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby
from operator import attrgetter

import polars as pl

from polars_regmetrics._analysis.saving.saved_terms import Reference, SavedTerms
from polars_regmetrics._audit.states.keys import State
from polars_regmetrics._core.columns import to_expr
from polars_regmetrics._core.roles import HISTORY_SCALES, HORIZON, Roles
from polars_regmetrics._engine.binning.time_profile import from_ticks
from polars_regmetrics._engine.state import cells
from polars_regmetrics._engine.state.manifest import Manifest
from polars_regmetrics._io.preparation.timeline import CUTOFF, TIME, Timeline, cast_time

_PLACEHOLDERS = frozendict(
    {cells.NULL: None, cells.FINITE: 1.0, cells.ZERO: 0.0, cells.NON_FINITE: math.nan}
)
_BACKTEST_NAMES = (cells.FIRST_TICK, *(cells.VALUE_PREFIX + name for name in HISTORY_SCALES))


def _iterate_equivalents(reference: Reference, manifest: Manifest) -> Iterator[Reference]:
    """Yield `reference`, and those that mean the same in a state with fewer distinctions."""
    yield reference
    metric, name, other_name, index = reference
    if other_name in manifest.models:
        yield metric, name, None, index  # There, both models have the same levels.
    if metric is None:
        yield metric, str(name).replace("model/point ", "model/0.5 ", 1), other_name, index


def _read_status(label: str, table: pl.DataFrame, manifest: Manifest) -> pl.Expr:
    """Return the status of the input `label`. That of a model which the state lacks is null."""
    if (column := cells.STATUS_PREFIX + label) in table:
        return to_expr(column)
    part, _, name = label.partition(" ")
    if not isinstance(levels := manifest.models.get(name), list):
        return pl.lit(cells.NULL)
    if part == "model/presence":
        statuses = (_read_status(f"model/{q} {name}", table, manifest) for q in levels)
        return pl.min_horizontal(*statuses, cells.FINITE)
    if part == "model/point":
        return _read_status(f"model/0.5 {name}", table, manifest)
    return pl.lit(cells.NULL)


def _convert_cells(table: pl.DataFrame, manifest: Manifest, saved: SavedTerms) -> pl.DataFrame:
    """Return the sums of `table` under the numbering of `saved`, and the placeholders."""
    stored = {
        tuple(r): index for index, references in enumerate(manifest.terms) for r in references
    }
    own_indices = {
        term.key: stored[equivalent]
        for reference, term in saved.terms.items()
        for equivalent in reversed(list(_iterate_equivalents(reference, manifest)))
        if equivalent in stored
    }

    def read_column(name: str | None, default: float | None) -> pl.Expr:
        return to_expr(name) if name and name in table else pl.lit(default, pl.Float64)

    # A sum that a state lacks is normally of a model whose status there is null, and is not read.
    columns = {
        str(product.format_name(saved.indices)): read_column(
            product.format_name(own_indices), math.nan
        )
        for product in saved.products
    }
    for key in saved.centered_keys:
        name = cells.format_shift_name(own_indices.get(key, -1))
        columns[cells.format_shift_name(saved.indices[key])] = read_column(name, 0.0)
    contents = saved.context.roles.saved
    for label, column in saved.inputs.items():
        if contents and column in contents.input_names:
            status = _read_status(label, table, manifest)
            columns[str(column)] = status.replace_strict(_PLACEHOLDERS, return_dtype=pl.Float64)
    columns |= {name: read_column(name, None) for name in _BACKTEST_NAMES}
    return table.with_columns(**columns)[[cells.ROWS, *columns]]


def _share_first_scales(table: pl.DataFrame, saved: SavedTerms) -> pl.DataFrame:
    """Scale every cell as its series' first forecast, which each state took its own first for."""
    roles, updates = saved.context.roles, dict[str, pl.Expr]()
    order = pl.when(roles.build_prediction_mask()).then(pl.col(cells.FIRST_TICK))
    ratios: dict[str, pl.Expr] = {}
    for name in (name for name in HISTORY_SCALES if name in table):
        own = pl.col(cells.VALUE_PREFIX + name).replace(-math.inf, None)
        first = own.sort_by(order, nulls_last=True).first().over(roles.backtest.series or 0)
        table = table.with_columns(
            (own / first).fill_null(math.nan).alias(f"§ratio {name}"),
            pl.when(first.is_not_null()).then(1.0).alias(name),
        )
        scale = saved.context.builder.get_input(name)
        ratios |= {
            term.key: pl.col(f"§ratio {name}")
            for term in saved.terms.values()
            if scale in term.leaves
        }
    # Every metric that reads a history's scale divides its terms by it.
    for product in saved.products:
        if factors := [ratios[factor.key] for factor in product.factors if factor.key in ratios]:
            name = str(product.format_name(saved.indices))
            updates[name] = math.prod(factors, start=to_expr(name))
    return table.with_columns(**updates).drop(pl.selectors.starts_with("§ratio "))


def _recompute_horizons(table: pl.DataFrame, roles: Roles, time_name: str) -> pl.DataFrame:
    """Count the horizons in the steps of all states, which one state may not show."""
    dtype, name = table.schema[time_name], str(roles.backtest.cutoff)
    time = from_ticks(table[cells.FIRST_TICK].replace(math.inf, None), dtype)
    cutoff = cast_time(to_expr(name), table.schema[name], dtype, "The cutoff")
    rows = table.select(
        *map(to_expr, roles.backtest.series), time.alias(TIME), cutoff.alias(CUTOFF)
    )
    timeline = Timeline(rows.lazy(), roles.backtest.series)
    horizons = timeline.compute_horizons(timeline.infer_calendar())
    keys = horizons.drop(HORIZON).columns
    return table.with_columns(
        rows.join(horizons, keys, "left", nulls_equal=True, maintain_order="left")[HORIZON]
    )


def merge_cells(states: Sequence[State], keys: pl.DataFrame, saved: SavedTerms) -> pl.DataFrame:
    """Return the cells of all `states`, with their `keys`, as one table of all rows would give."""
    tables = (
        _convert_cells(
            pl.concat(
                (state.table.drop(keys.columns) for state in run),
                how="diagonal_relaxed",
                rechunk=True,
            ),
            manifest,
            saved,
        )
        for manifest, run in groupby(states, attrgetter("manifest"))
    )
    table, roles = pl.DataFrame([*keys, *pl.concat(tables, rechunk=True)]), saved.context.roles
    backtest, time_name = roles.backtest, states[0].manifest.time
    if len(states) > 1 and time_name and not table[cells.FIRST_TICK].has_nulls():
        if backtest.has_history and backtest.cutoff is None:
            table = _share_first_scales(table, saved)
        elif not backtest.has_history and all(s.manifest.has_derived_horizon for s in states):
            table = _recompute_horizons(table, roles, time_name)
    return table.drop(_BACKTEST_NAMES)

"""Detects the series keys of a panel: columns whose values recur at nearly every time step."""

from collections.abc import Mapping, Sequence

import numpy as np
import polars as pl

from polars_regmetrics._analysis.base.context import AnalysisContext
from polars_regmetrics._analysis.base.estimation.dependence import MIN_SERIES_COUNT
from polars_regmetrics._core.columns import combine_columns, to_expr
from polars_regmetrics._engine.binning.time_profile import TimeProfile
from polars_regmetrics._engine.planning.grouping import group_by_columns, group_by_keys
from polars_regmetrics._engine.planning.plan import AggregateRequest
from polars_regmetrics._engine.planning.specs import ROW_COUNT
from polars_regmetrics._engine.state.cells import SERIES_PREFIX
from polars_regmetrics._inference.time_noise import MIN_UNIT_COUNT

_WINDOW_LENGTH = 8
_WINDOW_POSITIONS = (0.2, 0.5, 0.8)
_MIN_MODAL_SHARE = 0.6
_MIN_PRESENCE = 0.8
_MAX_KEY_COUNT = 3


def _filter_steps(
    context: AnalysisContext, time: TimeProfile, windows: list[slice], names: list[str]
) -> AnalysisContext:
    """Return the context of the rows in `windows` of days, prepared to read `names`."""
    starts = np.r_[time.day_starts, len(time.steps)]
    is_inside = pl.any_horizontal(
        time.is_within_steps(starts[w.start], starts[w.stop] - 1) for w in windows
    )
    keys = group_by_columns([time.time, *names])
    provider = context.provider.filter_rows(is_inside).cache_inputs(AggregateRequest(grouping=keys))
    return context.with_provider(provider)


def _count_cells(
    context: AnalysisContext, time: TimeProfile, names: Sequence[str]
) -> dict[str, pl.DataFrame]:
    """Return, for each of `names`, the `rows` of each day, as `tick`, and value, as `id`."""

    def count_column(name: str) -> pl.DataFrame:
        grouping = group_by_keys(tick=time.compute_block(time.day_starts), id=to_expr(name))
        table = context.get_aggregates(AggregateRequest(grouping=grouping)).table
        return table.rename({ROW_COUNT.key: "rows"})

    return dict(zip(names, context.map_tasks(count_column, names), strict=True))


def _has_regular_cells(cells: pl.DataFrame) -> bool:
    """Return whether most rows are in cells of their step's modal size, with several per step."""
    rows = pl.col("rows")
    by_size = cells.group_by("tick", size=rows).agg(rows.sum(), cell_count=pl.len())
    by_step = by_size.group_by("tick").agg(rows.max(), pl.col("cell_count").sum())
    modal_rows, cell_count = by_step.select(rows.sum(), pl.col("cell_count").median()).row(0)
    return bool(
        cells.height
        and cell_count > 1
        and modal_rows >= _MIN_MODAL_SHARE * int(cells["rows"].sum())
    )


def _has_recurring_ids(cells: pl.DataFrame, window_starts: pl.Series) -> bool:
    """Return whether, within each window, ids occur at most of the steps in their span."""
    step, tick = pl.col("step"), pl.col("tick").cast(pl.Float64)
    indexed = cells.with_columns(
        step=tick.rank("dense"), window=tick.bin_intervals(window_starts, labels=False)
    )
    by_id = indexed.group_by("window", "id").agg(count=pl.len(), span=step.max() - step.min() + 1)
    presence, median = by_id.select(
        pl.col("count").sum() / pl.col("span").sum(), median=pl.col("count").median()
    ).row(0)
    # Ids that are drawn at random repeat within a step about as often as they are present.
    repeated_share = (
        cells.filter(pl.col("rows") > 1)["rows"].sum() / cells.select(pl.sum("rows")).item()
    )
    return bool(
        (presence >= _MIN_PRESENCE or repeated_share < presence / 4) and median >= MIN_UNIT_COUNT
    )


def detect_series_keys(
    context: AnalysisContext, time: TimeProfile
) -> Mapping[tuple[str, ...], int]:
    """Return the columns of each series key, with its number of ids in the sampled steps.

    The steps are sampled by time, so the result does not depend on the order of the rows.
    """
    saved = [name for name in context.schema if name.startswith(SERIES_PREFIX)]
    id_counts = {name: count_ids(context, [name]) for name in saved}
    sample, detected = _detect_recurring_ids(context, time)
    return _select_keys(context if saved else sample, id_counts | detected)


def _detect_recurring_ids(
    context: AnalysisContext, time: TimeProfile
) -> tuple[AnalysisContext, dict[str, int]]:
    """Return the sampled steps, and the columns whose ids recur there, with their number."""
    names, step_count = context.series_candidates, len(time.day_starts)
    if not names or step_count < MIN_UNIT_COUNT:
        return context, {}
    cumulative = np.cumsum(np.add.reduceat(time.row_counts, time.day_starts))
    targets = [position * float(cumulative[-1]) for position in _WINDOW_POSITIONS]
    centers: list[int] = cumulative.searchsorted(targets).tolist()
    # One step rules out most columns, at a small fraction of the cost of the windows.
    probe = _filter_steps(context, time, [slice(centers[1], centers[1] + 1)], names)
    by_name = _count_cells(probe, time, names)
    if not (names := [name for name in names if _has_regular_cells(by_name[name])]):
        return context, {}
    windows = [slice(0, step_count)]
    if step_count > 2 * _WINDOW_LENGTH * len(centers):
        starts = sorted({min(center, step_count - _WINDOW_LENGTH) for center in centers})
        starts = [
            s
            for s, previous in zip(starts, [-np.inf, *starts], strict=False)
            if s - previous >= _WINDOW_LENGTH
        ]
        windows = [slice(start, start + _WINDOW_LENGTH) for start in starts]
    sample = _filter_steps(context, time, windows, names)
    window_starts = pl.Series([float(window.start) for window in windows])
    id_counts = {
        name: cells["id"].n_unique()
        for name, cells in _count_cells(sample, time, names).items()
        if _has_regular_cells(cells) and _has_recurring_ids(cells, window_starts)
    }
    return sample, id_counts


def list_possible_keys(context: AnalysisContext, period: pl.Expr) -> list[tuple[str, ...]]:
    """Return the keys that could be series in a table with too few periods to show them recur."""

    def count_regular_ids(names: Sequence[str]) -> int:
        grouping = group_by_keys(tick=period, id=combine_columns(names))
        table = context.get_aggregates(AggregateRequest(grouping=grouping)).table
        return table["id"].n_unique() * _has_regular_cells(table.rename({ROW_COUNT.key: "rows"}))

    keys: list[tuple[str, ...]] = [(name,) for name in context.series_candidates]
    counts = dict(zip(keys, context.map_tasks(count_regular_ids, keys), strict=True))
    small = tuple(key[0] for key in keys if 0 < counts[key] < MIN_SERIES_COUNT)[:_MAX_KEY_COUNT]
    if len(small) > 1:
        counts[small] = count_regular_ids(small)
    large = (key for key in counts if counts[key] >= MIN_SERIES_COUNT)
    return sorted(large, key=lambda key: counts[key])[:_MAX_KEY_COUNT]


def count_ids(context: AnalysisContext, names: Sequence[str]) -> int:
    """Return the number of distinct combinations of the columns in `names`."""
    request = AggregateRequest(grouping=group_by_columns(names))
    return context.get_aggregates(request).table.height


def _select_keys(
    context: AnalysisContext, id_counts: Mapping[str, int]
) -> dict[tuple[str, ...], int]:
    """Drop the columns that a finer one determines. Join those that each have too few ids."""
    if len(id_counts) < 2:
        return {(name,): count for name, count in id_counts.items()}
    ids = context.get_aggregates(AggregateRequest(grouping=group_by_columns(id_counts))).table
    ids = ids[:, : len(id_counts)]
    ids.columns = list(id_counts)
    names: list[str] = []
    for name in sorted(id_counts, key=lambda name: -id_counts[name]):
        if len(names) < _MAX_KEY_COUNT and all(
            ids[finer, name].n_unique() > id_counts[finer] for finer in names
        ):
            names.append(name)
    if large := [name for name in names if id_counts[name] >= MIN_SERIES_COUNT]:
        return {(name,): id_counts[name] for name in large}
    return {tuple(names): ids[names].n_unique()}

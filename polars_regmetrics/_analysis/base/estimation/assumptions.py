"""Chooses the dependence model from the roles and the data, and describes it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import polars as pl

from polars_regmetrics._analysis.base.context import AnalysisContext
from polars_regmetrics._analysis.base.estimation.dependence import (
    MIN_SERIES_COUNT,
    DependenceModel,
    build_time_key,
)
from polars_regmetrics._analysis.base.estimation.repeats import find_repeated_id
from polars_regmetrics._analysis.base.estimation.series import (
    count_ids,
    detect_series_keys,
)
from polars_regmetrics._core.columns import combine_columns, to_expr
from polars_regmetrics._core.errors import InputError, format_names
from polars_regmetrics._core.schema import resolve_column
from polars_regmetrics._engine.binning.time_blocks import MAX_BLOCK_COUNT, choose_blocks
from polars_regmetrics._engine.binning.time_profile import TimeProfile
from polars_regmetrics._engine.planning.grouping import SamplingUnitKey, group_by_keys
from polars_regmetrics._engine.planning.plan import AggregateRequest
from polars_regmetrics._engine.state.cells import REPEAT_PREFIX, SERIES_PREFIX
from polars_regmetrics._inference.time_noise import MIN_UNIT_COUNT

_INDEPENDENT_HINT = ", or pass independent=True (--independent) if none does"


def find_time(context: AnalysisContext) -> TimeProfile | None:
    """Return the data's time, or raise InputError if several columns could be it."""
    profiles = context.get_time_profiles()
    if len(profiles) > 1:
        names = [profile.name for profile in profiles]
        raise InputError(
            f"The data has several date columns: {format_names(names)}. Say which one orders the "
            f'rows with time="{names[0]}" (--time)'
            f"{_INDEPENDENT_HINT if context.uses_time_dependence else ''}."
        )
    return profiles[0] if profiles else None


def require_time(context: AnalysisContext, method: str) -> TimeProfile:
    """Return the data's time, or raise InputError that `method` needs one."""
    if (time := find_time(context)) is None:
        raise InputError(f'{method} needs a date column that varies. Name one with time="...".')
    return time


def _find_correlated_time(context: AnalysisContext) -> TimeProfile | None:
    time = find_time(context) if context.uses_time_dependence else None
    if time is not None and context.roles.backtest.series and len(time.steps) < MIN_UNIT_COUNT:
        return None  # The named series are then the only units.
    if time is None or context.roles.time is not None:
        return time
    if time.undated_row_count > time.row_counts.sum():
        raise InputError(
            f'The one date column, "{time.name}", is mostly null. Say which column orders '
            f"the rows with time= (--time){_INDEPENDENT_HINT}."
        )
    return time if len(time.steps) > 1 else None


def _get_series_keys(
    context: AnalysisContext, time: TimeProfile | None
) -> Mapping[tuple[str, ...], int]:
    roles = context.roles
    if roles.backtest.series:
        if roles.is_independent or roles.cluster is not None or not roles.detects_series:
            return {}
        return {
            roles.backtest.series: context.get_memoized(
                "series count", lambda: count_ids(context, roles.backtest.series)
            )
        }
    if time is None:
        return {}
    return context.get_memoized("series", lambda: detect_series_keys(context, time))


def list_series_columns(context: AnalysisContext) -> list[str]:
    """Return the columns of the named or detected series keys."""
    time = _find_correlated_time(context)
    return [name for key in _get_series_keys(context, time) for name in key]


def _find_origin(context: AnalysisContext, time: TimeProfile | None) -> TimeProfile | None:
    """Return the forecasts' dates, if they are not the `time`. One fit has correlated errors."""
    if time is None or context.roles.backtest.origin in (None, time.name):
        return None
    return find_time(context.with_origin_time())


def _find_repeat_key(context: AnalysisContext, time: TimeProfile | None) -> str | None:
    """Return the repeated id, unless that is a series key already."""
    name = find_repeated_id(context)
    return None if (name,) in _get_series_keys(context, time) else name


def choose_dependence(context: AnalysisContext) -> DependenceModel:
    """Return the dependence between rows that intervals and tests allow for."""
    time, cluster = _find_correlated_time(context), context.roles.cluster
    clusters = [
        SamplingUnitKey(f"§series{index}", combine_columns(names), kind="series")
        for index, (names, count) in enumerate(_get_series_keys(context, time).items())
        if count >= MIN_SERIES_COUNT
    ]
    if cluster is not None:
        clusters.append(SamplingUnitKey("§cluster", to_expr(cluster)))
    elif (name := _find_repeat_key(context, time)) is not None:
        clusters.append(SamplingUnitKey("§repeat", to_expr(name), kind="repeat"))
    if (origin := _find_origin(context, time)) is not None:
        blocks = build_time_key("§origin", origin, choose_blocks(origin))
        clusters.append(replace(blocks, kind="cutoff"))
    return DependenceModel(tuple(clusters), time)


def list_few_values(context: AnalysisContext, key: pl.Expr, max_count: int) -> pl.Series | None:
    """Return the sorted distinct values of `key`, or None if there are more than `max_count`."""
    if context.provider.get_sample([key]).to_series().n_unique() > max_count:
        return None
    table = context.get_aggregates(AggregateRequest(grouping=group_by_keys(key=key))).table
    return table["key"] if table.height <= max_count else None


def check_unit_count(context: AnalysisContext) -> str | None:
    """Return a warning if there are too few times or clusters to test anything."""
    time, cluster, name = _find_correlated_time(context), context.roles.cluster, None
    if time is not None and len(time.steps) < MIN_UNIT_COUNT:
        name = time.name
    elif cluster is not None:
        values = list_few_values(context, to_expr(cluster), MIN_UNIT_COUNT - 1)
        name = None if values is None else resolve_column(context.schema, cluster)[0]
    if name is None:
        return None
    return (
        f'Nothing can be tested: rows that share a "{name}" are treated as correlated, and it has '
        f"fewer than {MIN_UNIT_COUNT} values. If rows are independent, pass independent=True "
        "(--independent) instead."
    )


class DependenceNames(NamedTuple):
    """The columns within which rows are treated as correlated."""

    cluster: str | None
    times: Sequence[str]
    """Several where the time is undecided."""
    series: Mapping[tuple[str, ...], int]
    """Each series key with its number of ids."""

    @property
    def cluster_keys(self) -> list[tuple[str, ...]]:
        """The cluster, and the series keys that are treated as clusters."""
        keys = [key for key, count in self.series.items() if count >= MIN_SERIES_COUNT]
        return keys if self.cluster is None else [(self.cluster,), *keys]


def get_dependence_names(context: AnalysisContext) -> DependenceNames:
    """Return the columns behind `choose_dependence`."""
    cluster = context.roles.cluster
    cluster_name = None if cluster is None else resolve_column(context.schema, cluster)[0]
    if context.uses_time_dependence and len(profiles := context.get_time_profiles()) > 1:
        return DependenceNames(cluster_name, [profile.name for profile in profiles], {})
    time = _find_correlated_time(context)
    # A saved state holds a hashed key under a prefix and the name of its column.
    series = {
        tuple(name.removeprefix(SERIES_PREFIX) for name in key): count
        for key, count in _get_series_keys(context, time).items()
    }
    if name := _find_repeat_key(context, time):
        cluster_name = name.removeprefix(REPEAT_PREFIX)
    return DependenceNames(cluster_name, [] if time is None else [time.name], series)


def describe_dependence(context: AnalysisContext) -> str:
    """Return what intervals assume about the rows, as a clause."""
    (cluster, times, series), clauses = get_dependence_names(context), []
    if cluster is not None:
        clauses.append(f'rows with the same "{cluster}" are treated as correlated')
    if len(times) > 1:
        clauses.append(f"time is undecided between {format_names(times)}")
    elif times:
        origin = "" if context.roles.time is not None else ", the data's one date column,"
        clauses.append(
            f'rows near in time "{times[0]}"{origin} are treated as correlated, '
            f"in up to {MAX_BLOCK_COUNT} blocks"
        )
    if len(times) == 1 and (origin_name := context.roles.backtest.origin) not in (None, *times):
        clauses.append(f'so are rows near in "{origin_name}"')
    clauses += (
        f"rows of the same series, {format_names(names)}, are treated as correlated"
        if count >= MIN_SERIES_COUNT
        else f"the {count} series of {format_names(names)} are treated as fixed, being too few "
        "to generalize from"
        for names, count in series.items()
    )
    return ", and ".join(clauses) or "rows are treated as independent"


def describe_assumptions(context: AnalysisContext) -> str:
    """Return `describe_dependence`, and how a backtest's series are averaged and scaled."""
    backtest, clauses = context.roles.backtest, [describe_dependence(context)]
    if backtest.series:
        clauses.append(backtest.describe_average())
    if folds := context.roles.fold:
        clauses.append(f"comparisons allow for the training of each {format_names(folds)}")
    return "; ".join(clauses) + "".join(f". {s[:-1]}" for s in backtest.describe_unscaled())

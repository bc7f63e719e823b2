"""Reduces the rows to the cells and the manifest of a saved state."""

import json
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from polars_regmetrics._analysis.base import defaults
from polars_regmetrics._analysis.base.context import AnalysisContext, resolve_keys
from polars_regmetrics._analysis.base.estimation import assumptions, repeats, series
from polars_regmetrics._analysis.saving.saved_terms import SavedTerms
from polars_regmetrics._core.columns import Column, Columns, list_columns, to_expr
from polars_regmetrics._core.errors import InputError, check_number, format_names
from polars_regmetrics._core.roles import (
    HISTORY_SCALES,
    HORIZON,
    Model,
    PointPrediction,
    QuantileForecast,
)
from polars_regmetrics._core.schema import resolve_column, resolve_float
from polars_regmetrics._definition.metric import REGISTRY, Metric
from polars_regmetrics._engine.binning.time_periods import build_periods
from polars_regmetrics._engine.binning.time_profile import TimeProfile, to_ticks
from polars_regmetrics._engine.planning.grouping import GroupKeys, group_by_columns, group_by_keys
from polars_regmetrics._engine.planning.plan import AggregateRequest
from polars_regmetrics._engine.planning.specs import (
    ROW_COUNT,
    Maximum,
    RowCheck,
    Sum,
    Term,
    build_maximum,
    build_moment,
    build_sum,
    wrap_input,
)
from polars_regmetrics._engine.state import cells, hashed_keys
from polars_regmetrics._engine.state.manifest import HashedKey, Manifest
from polars_regmetrics._inference.time_noise import MIN_UNIT_COUNT

_TEMPORARY_NAMES = ("§time offset", "§largest actual", "§negated smallest actual")
_MIN_DAY_MICROSECONDS = 23 * 3600e6


def _describe_metric(context: AnalysisContext, metric: Metric) -> dict[str, object]:
    """Return what rebuilds `metric`, or raise InputError if a state cannot answer for it."""
    definition, models = metric.definition, context.list_scorable_models(metric).values()
    reason = None
    if metric.kind not in ("sums", "extremes"):
        reason = "needs all of its rows at once, so saved parts would not add up to it"
    elif REGISTRY.get(definition.name) is not definition:
        reason = "does not have a name of its own from @prm.metric, by which to load it"
    elif metric.trace.raw_columns:
        reason = "reads a column with pl.col instead of rows.column"
    elif (metric.trace.levels or metric.point_level != 0.5) and any(
        model in context.roles.sample_forecasts.values() for model in models
    ):
        reason = "reads quantiles of samples"
    description = {
        "name": metric.name,
        "definition": definition.name,
        "parameters": metric.parameters,
    }
    try:
        description = json.loads(json.dumps(description, allow_nan=False, default=np.generic.item))
    except TypeError, ValueError:
        reason = reason or "has a parameter that is not a finite number or a name"
    if reason:
        raise InputError(
            f"metrics= has {metric.name}, which cannot be saved: it {reason}. Save metrics that "
            "are built from means or extremes, such as mae, rmse, r2, within:5 or max_ae."
        )
    return description  # type: ignore[return-value]


def _describe_model(model: Model) -> str | list[float]:
    if isinstance(model, QuantileForecast):
        return list(model.columns_by_level)
    return "point" if isinstance(model, PointPrediction) else "samples"


def _build_time_key(
    context: AnalysisContext, every: str | float | None
) -> tuple[TimeProfile | None, pl.Expr | None, str | float | None]:
    """Return the time, the start of each row's period, and the period's length."""
    if len(candidates := context.time_candidates) > 1:
        candidates = [profile.time for profile in context.get_time_profiles()] or candidates
    if len(candidates) > 1:
        names = [resolve_column(context.schema, column)[0] for column in candidates]
        raise InputError(
            f"The data has several date columns: {format_names(names)}. Say which one orders "
            f'the rows with time="{names[0]}" (--time).'
        )
    if not candidates:
        if every is not None:
            raise InputError(f'every={every!r} needs a date column. Name one with time="...".')
        return None, None, None
    # One day's rows have a time that does not vary, which other analyses would not take for one.
    profile = context.provider.get_time_profile(candidates[0], context.roles)
    if profile.ticks_per_day is None and isinstance(every, str):
        # One state's period codes may not show whether they are months or weeks.
        check_number(f'With numbers in "{profile.name}", every', every, above=0)
    is_kept = every is None and (profile.ticks_per_day is None or _has_daily_instants(profile))
    every = "1d" if every is None and profile.ticks_per_day is not None else every
    if is_kept or every is None:
        return profile, profile.time, every
    return profile, build_periods(profile, every).start, every


def _has_daily_instants(profile: TimeProfile) -> bool:
    """Return whether the times may be local days in UTC, which truncating would date wrongly."""
    if not (isinstance(profile.dtype, pl.Datetime) and profile.dtype.time_zone == "UTC"):
        return False
    is_single = np.array_equal(profile.steps, profile.step_ends)
    return bool(is_single and (np.diff(profile.steps) >= _MIN_DAY_MICROSECONDS).all())


def _is_time_column(context: AnalysisContext, key: pl.Expr, name: str) -> bool:
    return any(key.meta.eq(to_expr(column)) for column in (name, *context.time_candidates))


def compute_state(
    context: AnalysisContext,
    by: Columns,
    every: str | float | None,
    named_metrics: Mapping[str, Metric] | None,
) -> tuple[pl.DataFrame, Manifest]:
    """See `Audit.save_state`."""
    context.require_rows("save_state")
    roles, backtest = context.roles, context.roles.backtest
    metrics = shown = (
        defaults.list_default_metrics(roles) if named_metrics is None else named_metrics
    )
    if named_metrics is None and roles.point_columns:
        sparse_metric = defaults.choose_sparse_metric(roles)
        metrics = {**shown, sparse_metric.name: sparse_metric}
    descriptions = {label: _describe_metric(context, metric) for label, metric in metrics.items()}
    horizon_names = [HORIZON] if backtest.cutoff is not None and HORIZON in context.schema else []
    requested = resolve_keys(context.schema, by, [])
    keys = {
        name: requested.grouping.expressions[key] for key, name in requested.output_names.items()
    }
    context = context.cache_inputs(
        metrics.values(), [*list_columns(by), *horizon_names], reads_time=True
    )
    time, period, every = _build_time_key(context, every)
    time_keys = {} if time is None or period is None else {time.name: period}

    def get_name(column: Column | None) -> str | None:
        return None if column is None else resolve_column(context.schema, column)[0]

    detected = [] if backtest.series else assumptions.list_series_columns(context)
    for column in (
        roles.cluster,
        *roles.fold,
        *backtest.window_names,
        backtest.forecast_date,
        *horizon_names,
        *detected,
    ):
        if column is not None:
            name = resolve_column(context.schema, column)[0]
            if not keys.setdefault(name, to_expr(column)).meta.eq(to_expr(column)):
                raise InputError(
                    f'by= has another key named "{name}", like a role. Give it an alias.'
                )
    for name, key in keys.items():
        if name.startswith("§") or (name in time_keys and not _is_time_column(context, key, name)):
            raise InputError(f'by= has a key named "{name}", which is taken. Give it an alias.')
    saved = SavedTerms(context.with_pooled_rows(), metrics)
    summaries = _plan_summaries(context, time, period)
    codes, hashed_descriptions = _plan_hashed_keys(context, time, period, keys)
    table, terms = _compute_cells(saved, keys | time_keys | codes, summaries)
    offsets, largest, smallest = (table[name] for name in _TEMPORARY_NAMES)
    table = table.drop(_TEMPORARY_NAMES).cast({cells.FINGERPRINT: pl.Int64})
    table = table.with_columns(-pl.selectors.by_name(cells.FIRST_TICK, require_all=False).as_expr())
    manifest = Manifest(
        actual=get_name(roles.actual),
        weight=get_name(roles.weight),
        cluster=get_name(roles.cluster),
        time=next(iter(time_keys), None),
        is_time_named=roles.time is not None,
        is_independent=roles.is_independent,
        detects_series=roles.detects_series,
        series=list(backtest.series),
        cutoff=backtest.cutoff,
        forecast_date=backtest.forecast_date,
        average=("series" if backtest.averages_series else "rows") if backtest.series else None,
        season=backtest.season,
        computed_roles=[
            role
            for role in ("actual", "weight")
            if (column := getattr(roles, role)) is not None and not to_expr(column).meta.is_column()
        ],
        is_from_text=False,
        by=[
            n
            for n in dict.fromkeys([*requested.output_names.values(), *horizon_names])
            if n not in time_keys
        ],
        detected_series=detected,
        hashed_keys=hashed_descriptions,
        fold=list(roles.fold),
        repeat_count=repeats.count_repeats(context) if roles.fold else 1,
        every=every,
        models={name: _describe_model(model) for name, model in roles.models.items()},
        metrics=descriptions,
        default_metrics=list(shown),
        terms=terms,
        has_default_metrics=named_metrics is None,
        is_time_exact=not (offsets > 0).any(),
        has_derived_horizon=backtest.has_derived_horizon,
        has_varying_actuals=largest.n_unique() > 1 or (largest + smallest > 0).any(),
        optional_levels={
            name: sorted(model.optional_levels)
            for name, model in roles.forecasts.items()
            if model.presence is not None
        },
        separate_points=[
            name for name, model in roles.forecasts.items() if model.point is not None
        ],
    )
    return table, manifest


def _plan_hashed_keys(
    context: AnalysisContext,
    time: TimeProfile | None,
    period: pl.Expr | None,
    saved_names: Container[str],
) -> tuple[dict[str, pl.Expr], dict[str, HashedKey]]:
    """Return the code and the description of a repeated id, and of each possible series key."""
    sources: dict[str, Sequence[str]] = {}
    if time is not None and period is not None:
        first, last = time.tick_range
        day_count = (last - first) / (time.ticks_per_day or 1)
        if len(time.steps) < MIN_UNIT_COUNT or (
            time.ticks_per_day and day_count < MIN_UNIT_COUNT - 1
        ):
            sources = {
                cells.SERIES_PREFIX + ", ".join(names): names
                for names in series.list_possible_keys(context, period)
                if not all(name in saved_names for name in names)
            }
    if name := repeats.find_repeated_id(context):
        sources[cells.REPEAT_PREFIX + name] = [name]
    codes, descriptions = {}, {}
    for name, names in sources.items():
        label = hashed_keys.build_label(names)
        labels = context.get_aggregates(AggregateRequest(grouping=group_by_keys(x=label))).table[
            "x"
        ]
        codes[name] = label.replace_strict(labels, hashed_keys.choose_codes(labels), default=0)
        is_bucketed = len(labels) > hashed_keys.MAX_EXACT_COUNT
        descriptions[name] = HashedKey(columns=list(names), is_bucketed=is_bucketed)
    return codes, descriptions


def _plan_summaries(
    context: AnalysisContext, time: TimeProfile | None, period: pl.Expr | None
) -> dict[str, Sum | Maximum]:
    """Return the aggregates of a cell that no metric reads, by the name of their column."""
    roles, zero = context.roles, pl.lit(0.0)
    actual = zero if roles.actual is None else resolve_float(context.schema, roles.actual)
    ticks = offset = zero
    if time is not None and period is not None:
        ticks = time.ticks.cast(pl.Float64)
        offset = ticks - to_ticks(period, time.dtype).cast(pl.Float64)
    maxima = dict(zip(_TEMPORARY_NAMES, (offset, actual, -actual), strict=True))
    backtest = roles.backtest
    if backtest.has_history and backtest.cutoff is None:
        maxima |= {cells.VALUE_PREFIX + name: pl.col(name) for name in HISTORY_SCALES}
    if backtest.has_history or backtest.has_derived_horizon:
        maxima[cells.FIRST_TICK] = -ticks
    # A date and its midnight are the same time.
    days = ticks / (time.ticks_per_day or 1) if time else ticks
    first_column = to_expr(next(iter(roles.models.values())).columns[0])

    def build_term(value: pl.Expr) -> Term:
        is_constant = not value.meta.root_names()
        column = (
            pl.when(first_column.is_null()).then(value).otherwise(value) if is_constant else value
        )
        return Term(factors=(wrap_input(column),))

    return {
        cells.FINGERPRINT: build_sum(build_term(cells.build_row_hash(days, actual))),
        **{name: build_maximum(build_term(value)) for name, value in maxima.items()},
    }


def _build_status(value: pl.Expr, *, has_zero: bool) -> pl.Expr:
    status = pl.when(value.is_null()).then(cells.NULL)
    chained = status.when(~value.is_finite()).then(cells.NON_FINITE)
    chained = chained.when(value == 0).then(cells.ZERO) if has_zero else chained
    return chained.otherwise(cells.FINITE).cast(pl.Int8)


def _compute_cells(
    saved: SavedTerms, keys: Mapping[str, pl.Expr], summaries: Mapping[str, Sum | Maximum]
) -> tuple[pl.DataFrame, list[list[list[object]]]]:
    """Return the table of a state, and the references of each of its terms."""
    context = saved.context
    statuses = {
        cells.STATUS_PREFIX + label: _build_status(
            resolve_float(context.schema, column), has_zero=label in ("actual", "weight")
        )
        for label, column in saved.inputs.items()
    }
    provider, status_columns = context.provider.cache_expressions(list(statuses.values()))
    grouping: GroupKeys = group_by_columns([*keys.values(), *status_columns])
    nodes = {term.key: term for term in saved.terms.values()}
    indices = saved.indices
    centered = {key: build_moment(nodes[key], Term(), 1)[0] for key in saved.centered_keys}
    totals = {key: build_sum(Term(factors=(nodes[key],))) for key in centered}
    checks = [spec for spec in saved.specs if isinstance(spec, RowCheck)]
    # Each cell is centered on its own mean, so no offset costs it digits.
    state = provider.get_aggregates(AggregateRequest((*checks, *totals.values()), grouping))
    shifts = {
        centered[key].shift.key: pl.when(total.column.is_finite())
        .then(total.column / ROW_COUNT.column)
        .otherwise(0.0)
        for key, total in totals.items()
    }
    state = replace(
        state, table=state.table.with_columns(**shifts), shifts=frozendict.fromkeys(shifts, 0.0)
    )
    conditions = {
        node.key
        for spec in saved.specs
        if isinstance(spec, Sum | Maximum)
        for node in spec.term.conditions
    }
    specs: dict[str, Sum | Maximum] = dict(summaries)
    for product in saved.products:
        members = [centered[f.key] if f.is_centered else nodes[f.key] for f in product.factors]
        term = Term(frozenset(x for x in members if x.key in conditions)).with_factors(
            *(x for x in members if x.key not in conditions)
        )
        build_spec = build_sum if product.reducer == "sum" else build_maximum
        specs[str(product.format_name(indices))] = build_spec(term)
    request = AggregateRequest(tuple(specs.values()), grouping, needs_shared_shifts=True)
    table = provider.get_aggregates(request, state).table
    columns = [
        *zip([*keys, *statuses], grouping.key_names, strict=True),
        (cells.ROWS, ROW_COUNT.key),
        *((cells.format_shift_name(indices[key]), x.shift.key) for key, x in centered.items()),
        *((name, spec.key) for name, spec in specs.items()),
    ]
    references: list[list[list[object]]] = [[] for _ in indices]
    for reference, term_node in saved.terms.items():
        if term_node.key in indices:
            references[indices[term_node.key]].append(list(reference))
    return pl.DataFrame([table[key].alias(str(name)) for name, key in columns]), references

"""Ranks models by pairwise comparisons, each on the rows that both models predicted."""

from collections.abc import Mapping, Sequence
from functools import cache, partial
from itertools import chain, combinations

import numpy as np
import polars as pl

from polars_regmetrics._analysis.base.averaging import pool_single_steps
from polars_regmetrics._analysis.base.context import AnalysisContext, resolve_keys
from polars_regmetrics._analysis.base.defaults import choose_default_metric
from polars_regmetrics._analysis.base.estimation import sampling
from polars_regmetrics._analysis.base.estimation.intervals import check_confidence_level
from polars_regmetrics._analysis.base.estimation.repeats import add_folds
from polars_regmetrics._analysis.scoring.compare import (
    check_baseline,
    compute_difference,
    list_pair,
    share_narrowest_levels,
)
from polars_regmetrics._analysis.scoring.evaluate import evaluate_groups
from polars_regmetrics._core.arrays import Array, build_nullable_series, ignore_float_errors
from polars_regmetrics._core.columns import Columns
from polars_regmetrics._core.errors import InputError
from polars_regmetrics._core.roles import Model
from polars_regmetrics._definition.metric import Metric
from polars_regmetrics._definition.naming import resolve_metric
from polars_regmetrics._engine.planning.grouping import GroupKeys, group_by_columns
from polars_regmetrics._engine.planning.plan import AggregateRequest
from polars_regmetrics._engine.planning.planned_rows import PlannedMetric
from polars_regmetrics._engine.planning.row_expr import InputColumn, RowExpr, build_row_expr
from polars_regmetrics._engine.planning.specs import Term, build_sum
from polars_regmetrics._engine.state.aggregate_state import GROUP_INDEX
from polars_regmetrics._engine.state.merge import join_new_columns
from polars_regmetrics._inference.best_set import select_best_set
from polars_regmetrics._inference.formula import evaluate_formula

MAX_RANKED_MODELS = 60

_RESULT_COLUMNS = (
    "predicted", "metric", "rank", "n", "n_unpredicted", "value",
    "relative_skill", "mean_rank", "win_rate", "in_best_set",
)  # fmt: skip


def compute_rank(loss: pl.Expr) -> pl.Expr:
    """Return the rank of `loss`, from 1 for the lowest. NaN has none."""
    # Rounding keeps the last bits of parallel sums from breaking a tie.
    return loss.fill_nan(None).round_sig_figs(11).rank("min").cast(pl.Int64)


@ignore_float_errors
def rank_models(
    context: AnalysisContext, metric: Metric | None, by: Columns, baseline: str | None, ci: float
) -> pl.DataFrame:
    """See `Audit.rank_models`."""
    check_confidence_level(ci)
    keys = resolve_keys(context.schema, by, _RESULT_COLUMNS)
    grouping, key_names = keys.grouping, keys.grouping.key_names
    reads_time, metrics = context.uses_time_dependence, [metric] if metric else []
    context = context.cache_inputs(metrics, grouping.input_expressions, reads_time=reads_time)
    metric = metric or choose_default_metric(context)
    sampling.require_testable(metric, "rank_models")
    check_baseline(context, metric, baseline)
    context = context.with_models(context.list_scorable_models(metric))
    if len(names := list(context.roles.models)) > MAX_RANKED_MODELS:
        raise InputError(
            f"rank_models compares every pair of up to {MAX_RANKED_MODELS} models, and there are "
            f"{len(names):,}. Find the leaders with evaluate, and rank those."
        )
    shared = share_narrowest_levels(context, metric)
    table = evaluate_groups(shared, grouping, {"value": metric}, None)
    groups = table.gather_every(len(names)).with_row_index(GROUP_INDEX)[[GROUP_INDEX, *key_names]]
    skipped = "n_missing" if context.roles.actual is None else "n_unpredicted"
    partial_names = set(table.filter(pl.col(skipped) > 0)["predicted"])
    if shared is not context:
        partial_names = set(names)
    values, p_values = _compare_pairs(context, metric, grouping, partial_names, ci)
    diagonal = np.arange(len(names))
    values[:, diagonal, diagonal] = table["value"].to_numpy().reshape(-1, len(names))
    losses = metric.to_loss(values)
    distances = losses if metric.target is not None else metric.to_distance(values)
    skills = _compute_skills(np.full_like(values, np.nan) if distances is None else distances)
    if baseline is not None:
        skills = skills / skills[:, [names.index(baseline)]]
    if context.roles.backtest.series:
        ranks, win_rates = _count_series_wins(context, metric, grouping, groups, partial_names)
    else:
        ranks, win_rates = _count_row_wins(context, metric, grouping)
    columns = {"relative_skill": skills, "mean_rank": ranks, "win_rate": win_rates}
    table = table.with_columns(
        *(build_nullable_series(name, array.ravel()) for name, array in columns.items()),
        in_best_set=select_best_set(losses, p_values, 1 - ci).ravel(),
        metric=pl.lit(metric.name),
        group=pl.int_range(pl.len()) // len(names),
    )
    # Values on different rows or levels are not comparable, so relative skill ranks those groups.
    skill, is_scored = pl.col("relative_skill"), pl.col("n") > 0
    uses_skill = (((pl.col(skipped) > 0) & is_scored).any() | (shared is not context)) & (
        (skill.is_finite() & (skill > 0)).fill_null(False) | ~is_scored
    ).all()
    loss = pl.when(uses_skill).then(skill).otherwise(metric.to_loss(pl.col("value")))
    table = table.with_columns(rank=compute_rank(loss).over("group"))
    table = table.sort("group", "rank", nulls_last=True, maintain_order=True)
    return keys.rename_keys(table.select(*key_names, *_RESULT_COLUMNS))


def _plan_pairs(
    context: AnalysisContext, metric: Metric, partial_names: set[str]
) -> dict[tuple[int, int], list[PlannedMetric]]:
    """Plan each pair of models, by their indices, on the rows and the levels that both have."""
    pairs = {}
    for (i, first), (j, second) in combinations(enumerate(context.roles.models), 2):
        models = list_pair(context, metric, first, second)
        # Only a model that skips rows restricts the other's, so most pairs share their sums.
        paired = [
            column
            for name, model in zip((first, second), models, strict=True)
            if name in partial_names
            for column in context.builder.list_model_columns(metric, model)
        ]
        pairs[i, j] = [context.plan_metric(metric, model, paired) for model in models]
    return pairs


def _compare_pairs(
    context: AnalysisContext,
    metric: Metric,
    grouping: GroupKeys,
    partial_names: set[str],
    ci: float,
) -> tuple[Array, Array]:
    """Return by group, model and other model: its value on their shared rows, and the p-value."""
    context, dependence = sampling.prepare_inference(context, [metric], grouping)
    names, pairs = context.roles.models, _plan_pairs(context, metric, partial_names)
    sampled, estimates = sampling.sample_contrasts(
        context, add_folds(context, dependence), grouping, list(pairs.values())
    )
    values, p_values = np.full((2, sampled.state.table.height, len(names), len(names)), np.nan)
    for (i, j), estimate in zip(pairs, estimates, strict=True):
        table = compute_difference(sampled, estimate, ci)
        values[:, i, j], values[:, j, i] = table["value", "baseline_value"].to_numpy().T
        p_values[:, i, j] = p_values[:, j, i] = table["p_value"].to_numpy()
    return values, p_values


def _compute_skills(distances: Array) -> Array:
    """Return the geometric mean of each model's ratios to the models that it shares rows with."""
    others = distances.transpose(0, 2, 1)
    logs = np.where(distances == others, 0.0, np.log(distances / others))
    is_known = ~np.isnan(logs)
    counts, scored_counts = is_known.sum(axis=2), is_known.any(axis=2).sum(axis=1, keepdims=True)
    # A model that shares no row with the others would get 1, from its ratio to itself.
    is_isolated = (counts == 1) & (scored_counts > 1)
    skills: Array = np.exp(np.nansum(logs, axis=2) / counts)
    return np.where(is_isolated, np.nan, skills)


def _count_series_wins(
    context: AnalysisContext,
    metric: Metric,
    grouping: GroupKeys,
    groups: pl.DataFrame,
    partial_names: set[str],
) -> tuple[Array, Array]:
    """Return by group and model: the mean rank over series, and the share of pairs that it wins."""
    series = group_by_columns(context.roles.backtest.series, "§series").expressions
    by_series = GroupKeys(grouping.expressions | series)
    context = pool_single_steps(context, by_series)
    pairs = _plan_pairs(context, metric, partial_names)
    own = [context.plan_metric(metric, model) for model in context.roles.models.values()]
    specs = tuple(spec for planned in chain(own, *pairs.values()) for spec in planned.specs)
    state = context.get_aggregates(AggregateRequest(specs, by_series))
    indices = np.zeros(state.table.height, int)
    if names := grouping.key_names:
        indices = join_new_columns(state.table[names], groups, names)[GROUP_INDEX].to_numpy()

    def compute_losses(planned: PlannedMetric) -> Array:
        values = pl.Series(evaluate_formula(planned.formula, state.arrays))
        return np.asarray(metric.to_loss(values.round_sig_figs(11).to_numpy()))

    sum_by_group = partial(np.bincount, indices, minlength=groups.height)
    counts = {}
    for key, pair in pairs.items():
        a, b = map(compute_losses, pair)
        counts[key] = (
            sum_by_group(~np.isnan(a) & ~np.isnan(b)),
            sum_by_group((a > b) + (a == b) / 2),
        )
    return _summarize_wins(counts, [sum_by_group(~np.isnan(compute_losses(p))) for p in own])


def _summarize_wins(
    counts: Mapping[tuple[int, int], tuple[Array, Array]], totals: Sequence[Array]
) -> tuple[Array, Array]:
    """Return the mean ranks and the win rates.

    `counts` has each pair's comparisons, and the defeats of its first model. `totals` has the
    number of units that each model is scored on.
    """
    defeats, comparisons = np.zeros((2, len(totals), len(totals[0])))
    for (i, j), (comparison_count, defeat_count) in counts.items():
        comparisons[[i, j]] += comparison_count
        defeats[i] += defeat_count
        defeats[j] += comparison_count - defeat_count
    return (1 + defeats / totals).T, (1 - defeats / comparisons).T


def _plan_row_loss(context: AnalysisContext, metric: Metric, model: Model) -> tuple[RowExpr, Term]:
    """Return a loss that orders the models on one row as `metric` does, and the row's weight."""
    planned = context.builder.plan_metric(metric, model)
    terms = planned.list_loss_terms()
    if len(terms) != 1 or not all(isinstance(x, InputColumn) for t in terms for x in t.leaves):
        substitute = resolve_metric("wis" if metric.needs_forecast else "mae")
        return _plan_row_loss(context, substitute, model)
    (term,) = terms
    loss = term.expr if metric.target is None else term.expr.abs()
    loss = loss if metric.trace.loss is None else metric.to_loss(term.expr)
    return build_row_expr(loss, [term]), planned.total_weight.term


def _count_row_wins(
    context: AnalysisContext, metric: Metric, grouping: GroupKeys
) -> tuple[Array, Array]:
    """Return the result of `_count_series_wins` over rows."""
    context.require_rows("rank_models")
    plan_loss, pairs = cache(partial(_plan_row_loss, context, metric)), {}
    for (i, name), (j, other_name) in combinations(enumerate(context.roles.models), 2):
        (first, own), (second, other) = map(plan_loss, list_pair(context, metric, name, other_name))
        weights = Term(own.conditions | other.conditions, own.factors)
        a, b = first.expr, second.expr
        defeat = build_row_expr(
            pl.when(a > b).then(1.0).when(a == b).then(0.5).otherwise(0.0), [first, second]
        )
        pairs[i, j] = build_sum(weights), build_sum(weights.with_factors(defeat))
    totals = [build_sum(plan_loss(model)[1]) for model in context.roles.models.values()]
    request = AggregateRequest((*totals, *chain(*pairs.values())), grouping)
    sums = context.get_aggregates(request).arrays
    counts = {
        key: (sums[weight.key], sums[defeats.key]) for key, (weight, defeats) in pairs.items()
    }
    return _summarize_wins(counts, [sums[total.key] for total in totals])

"""Ranks models by pairwise comparisons, each on the rows that both models predicted."""

from itertools import combinations

import numpy as np
import polars as pl

from polars_regmetrics._analysis import estimation
from polars_regmetrics._analysis.comparison import check_baseline, compute_difference, list_pair
from polars_regmetrics._analysis.context import AnalysisContext, resolve_keys
from polars_regmetrics._analysis.evaluation import evaluate_groups
from polars_regmetrics._analysis.sparsity import choose_default_metric
from polars_regmetrics._core.arrays import Array, build_nullable_series, ignore_float_errors
from polars_regmetrics._core.columns import Columns
from polars_regmetrics._core.errors import InputError
from polars_regmetrics._definition.metric import Metric
from polars_regmetrics._definition.naming import resolve_metric
from polars_regmetrics._inference.best_set import select_best_set
from polars_regmetrics._inference.intervals import check_confidence_level
from polars_regmetrics._planner.grouping import GroupKeys, group_by_columns
from polars_regmetrics._planner.plan import AggregateRequest
from polars_regmetrics._planner.row_expr import InputColumn, RowExpr, build_row_expr
from polars_regmetrics._planner.specs import Term, build_sum
from polars_regmetrics._state.aggregate_state import GROUP_INDEX
from polars_regmetrics._state.merge import join_new_columns

MAX_RANKED_MODELS = 60

_RESULT_COLUMNS = (
    *("predicted", "metric", "rank", "n", "n_unpredicted", "value"),
    *("relative_skill", "mean_rank", "win_rate", "in_best_set"),
)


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
    estimation.require_testable(metric, "rank_models")
    check_baseline(context, metric, baseline)
    context = context.with_models(context.list_scorable_models(metric))
    if len(names := list(context.roles.models)) > MAX_RANKED_MODELS:
        raise InputError(
            f"rank_models compares every pair of up to {MAX_RANKED_MODELS} models, and there are "
            f"{len(names):,}. Find the leaders with evaluate, and rank those."
        )
    table = evaluate_groups(context, grouping, {"value": metric}, None)
    groups = table.gather_every(len(names)).with_row_index(GROUP_INDEX)[[GROUP_INDEX, *key_names]]
    skipped = "n_missing" if context.roles.actual is None else "n_unpredicted"
    partial_names = set(table.filter(pl.col(skipped) > 0)["predicted"])
    values, p_values = _compare_pairs(context, metric, grouping, partial_names, ci)
    diagonal = np.arange(len(names))
    values[:, diagonal, diagonal] = table["value"].to_numpy().reshape(-1, len(names))
    losses = metric.to_loss(values)
    distances = losses if metric.target is not None else metric.to_distance(values)
    skills = _compute_skills(np.full_like(values, np.nan) if distances is None else distances)
    if baseline is not None:
        skills = skills / skills[:, [names.index(baseline)]]
    count_wins = _count_series_wins if context.roles.backtest.series else _count_row_wins
    ranks, win_rates = count_wins(context, metric, grouping, groups)
    columns = {"relative_skill": skills, "mean_rank": ranks, "win_rate": win_rates}
    table = table.with_columns(
        *(build_nullable_series(name, array.ravel()) for name, array in columns.items()),
        in_best_set=select_best_set(losses, p_values, 1 - ci).ravel(),
        metric=pl.lit(metric.name),
        group=pl.int_range(pl.len()) // len(names),
    )
    # Values on different rows are not comparable, so those groups are ranked by relative skill.
    skill, is_scored = pl.col("relative_skill"), pl.col("n") > 0
    uses_skill = ((pl.col(skipped) > 0) & is_scored).any() & (
        (skill.is_finite() & (skill > 0)).fill_null(False) | ~is_scored
    ).all()
    loss = pl.when(uses_skill).then(skill).otherwise(metric.to_loss(pl.col("value")))
    table = table.with_columns(rank=compute_rank(loss).over("group"))
    table = table.sort("group", "rank", nulls_last=True, maintain_order=True)
    return keys.rename_keys(table.select(*key_names, *_RESULT_COLUMNS))


def _compare_pairs(
    context: AnalysisContext,
    metric: Metric,
    grouping: GroupKeys,
    partial_names: set[str],
    ci: float,
) -> tuple[Array, Array]:
    """Return by group, model and rival: the model's value on their shared rows, and the p-value."""
    context, dependence = estimation.prepare_inference(context, [metric], grouping)
    names, builder, pairs = list(context.roles.models), context.builder, {}
    for (i, first), (j, second) in combinations(enumerate(names), 2):
        models = list_pair(context, metric, first, second)
        # Only a model that skips rows restricts the other's, so most pairs share their sums.
        paired = [
            column
            for name, model in zip((first, second), models, strict=True)
            if name in partial_names
            for column in builder.list_model_columns(metric, model)
        ]
        pairs[i, j] = [context.plan_metric(metric, model, paired) for model in models]
    sampled, estimates = estimation.sample_contrasts(
        context, dependence, grouping, list(pairs.values())
    )
    values, p_values = np.full((2, sampled.state.table.height, len(names), len(names)), np.nan)
    for (i, j), estimate in zip(pairs, estimates, strict=True):
        table = compute_difference(sampled, estimate, ci)
        values[:, i, j], values[:, j, i] = table["value", "baseline_value"].to_numpy().T
        p_values[:, i, j] = p_values[:, j, i] = table["p_value"].to_numpy()
    return values, p_values


def _compute_skills(distances: Array) -> Array:
    """Return the geometric mean of each model's ratios to the models that it shares rows with."""
    rivals = distances.transpose(0, 2, 1)
    logs = np.where(distances == rivals, 0.0, np.log(distances / rivals))
    is_known = ~np.isnan(logs)
    counts, scored_counts = is_known.sum(axis=2), is_known.any(axis=2).sum(axis=1, keepdims=True)
    # A model that shares no row with the others would get 1, from its ratio to itself.
    is_isolated = (counts == 1) & (scored_counts > 1)
    skills: Array = np.exp(np.nansum(logs, axis=2) / counts)
    return np.where(is_isolated, np.nan, skills)


def _count_series_wins(
    context: AnalysisContext, metric: Metric, grouping: GroupKeys, groups: pl.DataFrame
) -> tuple[Array, Array]:
    """Return by group and model: the mean rank over series, and the share of pairs that it wins."""
    series = group_by_columns(context.roles.backtest.series, "§series").expressions
    table = evaluate_groups(context, GroupKeys(grouping.expressions | series), {"v": metric}, None)
    model_count = len(context.roles.models)
    losses = metric.to_loss(table["v"].round_sig_figs(11).to_numpy().reshape(-1, model_count))
    indices = np.zeros(len(losses), int)
    if names := grouping.key_names:
        keys = table.gather_every(model_count)[names]
        indices = join_new_columns(keys, groups, names)[GROUP_INDEX].to_numpy()
    totals = np.zeros((3, groups.height, model_count))
    for model, own in enumerate(losses.T[:, :, None]):
        is_scored = ~np.isnan(own[:, 0])
        defeats = (own > losses).sum(axis=1) + ((own == losses).sum(axis=1) - is_scored) / 2
        pair_counts = ((~np.isnan(losses)).sum(axis=1) - 1) * is_scored
        for total, terms in zip(totals, (defeats, is_scored, pair_counts), strict=True):
            total[:, model] = np.bincount(indices, terms, groups.height)
    return 1 + totals[0] / totals[1], 1 - totals[0] / totals[2]


def _plan_row_loss(context: AnalysisContext, metric: Metric, name: str) -> tuple[RowExpr, Term]:
    """Return a loss that orders the models on one row as `metric` does, and the row's weight."""
    builder, model = context.builder, context.roles.models[name]
    planned = builder.plan_metric(metric, model)
    terms = planned.list_loss_terms()
    if len(terms) != 1 or not all(isinstance(x, InputColumn) for t in terms for x in t.leaves):
        return _plan_row_loss(
            context, resolve_metric("wis" if metric.needs_forecast else "mae"), name
        )
    (term,) = terms
    loss = term.expr if metric.target is None else term.expr.abs()
    loss = loss if metric.trace.loss is None else metric.to_loss(term.expr)
    return build_row_expr(loss, [term]), planned.total_weight.term


def _count_row_wins(
    context: AnalysisContext, metric: Metric, grouping: GroupKeys, groups: pl.DataFrame
) -> tuple[Array, Array]:
    """Return the result of `_count_series_wins` over rows."""
    context.require_rows("rank_models")
    losses = [_plan_row_loss(context, metric, name) for name in context.roles.models]
    pairs, defeats = {}, {}
    for (i, (first, own)), (j, (second, other)) in combinations(enumerate(losses), 2):
        weights = Term(own.conditions | other.conditions, own.factors)
        a, b = first.expr, second.expr
        defeat = build_row_expr(
            pl.when(a > b).then(1.0).when(a == b).then(0.5).otherwise(0.0), [first, second]
        )
        pairs[i, j], defeats[i, j] = build_sum(weights), build_sum(weights.with_factors(defeat))
    weights_by_model = [build_sum(weights) for _, weights in losses]
    specs = (*weights_by_model, *pairs.values(), *defeats.values())
    sums = context.provider.get_aggregates(AggregateRequest(specs, grouping)).arrays
    lost, compared = np.zeros((2, groups.height, len(losses)))
    for (i, j), spec in pairs.items():
        compared[:, [i, j]] += sums[spec.key][:, None]
        lost[:, i] += sums[defeats[i, j].key]
        lost[:, j] += sums[spec.key] - sums[defeats[i, j].key]
    return 1 + lost / np.column_stack([sums[s.key] for s in weights_by_model]), 1 - lost / compared

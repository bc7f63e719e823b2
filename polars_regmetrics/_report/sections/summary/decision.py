"""The sentences that say which model to use, and how sure that is."""

import math
from functools import partial

import polars as pl

from polars_regmetrics._charts.formatting import format_time
from polars_regmetrics._charts.table_charts import plot_leaderboard
from polars_regmetrics._report.blocks import Figure, Paragraph
from polars_regmetrics._report.sections.summary.findings import describe_change, describe_incident
from polars_regmetrics._report.view import Row, View, explain_metric, join_names, quote_name

_MAX_DRAWN_COUNT = 4
_CLEAR_RATIO = 1.1  # As for an incident.
_REASONS = frozendict(
    sparse="At least half of the actuals are 0, so MAE would reward predicting 0.",
    scale="The actuals differ widely in size, so misses are judged in proportion to them.",
)


def render_decision(view: View) -> list[Paragraph]:
    """Return the metric in use, the headline, and the evidence for it."""
    ranking, choice = view.selected.decision.ranking, view.results.choice
    basis = f"Judged by {explain_metric(view.metric)}."
    if choice.reason and view.metric is choice.leading:
        basis += f" {_REASONS[choice.reason]}"
    leader = ranking.against_leader.row(0, named=True)
    if leader["value"] is None or not math.isfinite(leader["value"]):
        headline, sentences = (
            f"{view.title} is not defined on these rows.",
            ["Choose another metric."],
        )
    elif ranking.leaderboard.height == 1:
        headline, sentences = _describe_single_model(view, leader)
    else:
        headline, advice = _choose_headline(view)
        sentences = [_describe_window(view), _describe_gap(view, leader)]
        sentences += [*_describe_other_leaders(view), _describe_own_incident(view), advice]
        warning = "No model has a lower RMSE than always predicting the average."
        if _is_constant_as_good(view, _CLEAR_RATIO) and not view.metric.needs_forecast:
            headline = warning
        elif _is_constant_as_good(view):
            sentences.append(warning)
    evidence = " ".join(filter(None, sentences))
    return [
        Paragraph(basis, "basis"),
        Paragraph(headline, "headline"),
        Paragraph(evidence, "evidence"),
    ]


def build_gap_figures(view: View) -> list[Figure]:
    """Return the chart of each model's paired difference from the leader, if there are several."""
    ranking = view.selected.decision.ranking
    table = ranking.against_leader.slice(1, _MAX_DRAWN_COUNT).drop_nulls("diff")
    table = table.filter(pl.col("predicted").is_in(view.results.models))
    if table.is_empty():
        return []
    caption = "Where a line crosses the dashed one, the gap could be chance."
    if table.select(
        ((pl.col("verdict") == "unclear") & (pl.col("diff_lo") * pl.col("diff_hi") > 0)).any()
    ).item():
        caption = "Lines are 95% intervals. The test of a lead is stricter than they are."
    plot = partial(
        plot_leaderboard, table.with_columns(baseline=pl.lit("the leader")), metric=view.metric
    )
    title = f"The gap to {quote_name(ranking.leader)}"
    return [Figure("decision", title, caption, plot, (ranking.leader,), view.metric.name)]


def render_headline(view: View) -> str:
    """Return the decision in one sentence."""
    return next(block.text for block in render_decision(view) if block.role == "headline")


def _is_constant_as_good(view: View, ratio: float = 1) -> bool:
    table = view.tables.get("against_constant")
    return table is not None and (table["rmse_ratio"].fill_null(0) >= ratio).all()


def _describe_own_incident(view: View) -> str:
    """Return the incident of one contender that is large enough to have caused a tie."""
    decision, table = view.selected.decision, view.tables.get("incidents")
    contenders = decision.ranking.contenders
    if table is None or decision.start is not None or len(contenders) < 2:
        return ""
    excess = (pl.col("value") - pl.col("reference_value")).abs() * pl.col("n")
    table = table.filter(pl.col("predicted").is_in(contenders))
    table = (
        table.group_by("predicted")
        .agg(pl.all().get(excess.arg_max()))
        .sort(excess, descending=True)
    )
    sizes = [*table.select(excess / view.results.row_counts.used).to_series(), 0, 0]
    scale = abs(
        view.tables["metrics"].get_column("mae", default=pl.Series([math.inf])).to_numpy().min()
    )
    if sizes[0] < max((_CLEAR_RATIO - 1) * scale, 2 * sizes[1]) or not sizes[0]:
        return ""
    row = table.row(0, named=True)
    return f"{quote_name(row['predicted'])} alone had an incident. {describe_incident(view, row)}"


def _describe_window(view: View) -> str:
    if (start := view.selected.decision.start) is None:
        return ""
    incidents = view.tables.get("incidents", pl.DataFrame()).to_dicts()
    causes = [
        f"{quote_name(row['predicted'])} broke. {describe_incident(view, row)}"
        for row in incidents
        if row["start"] == start and row["end"] is None
    ]
    steps = view.tables["trends"].filter(metric=pl.lit(view.metric.name))
    causes += (
        describe_change(view, row | {"is_lasting": True})
        for row in steps.to_dicts()
        if row["start"] == start
    )
    name, value = view.selected.ranking.leaderboard["predicted", "value"].row(0)
    overall = f"{quote_name(name)} leads with {view.format_value(value)}"
    if name == view.selected.decision.ranking.leader:
        overall = f"the lead of {quote_name(name)} could be chance"
    return (
        f"{causes[0]} So this is decided on the rows since then. "
        f"Over all rows, {overall}. Since then,"
    )


def _describe_single_model(view: View, row: Row) -> tuple[str, list[str]]:
    name, value = quote_name(row["predicted"]), view.format_value(row["value"])
    if pooled := view.results.pooled_models:
        return (
            f"These rows mix {pooled[0].model_count} models, so they do not show which to use.",
            [f"Together, their {view.title} is {value}."],
        )
    headline = {
        "mae": f"{name} misses by {value} on average.",
        "wape": f"{name} misses by {value} of the actuals.",
    }.get(view.metric.name, f"The {view.title} of {name} is {value}.")
    sentences = []
    if row["value_lo"] is not None:
        low, high = view.format_value(row["value_lo"]), view.format_value(row["value_hi"])
        sentences.append(f"Allowing for chance, that figure is between {low} and {high}.")
    if _is_constant_as_good(view):
        return headline, [*sentences, "Always predicting the average would do as well or better."]
    return headline, [*sentences, "No other model was scored, so there is no ranking."]


def _choose_headline(view: View) -> tuple[str, str]:
    """Return the headline for several models, and the advice that follows the evidence."""
    ranking, baseline = view.selected.decision.ranking, view.results.options.baseline
    leader, table = quote_name(ranking.leader), ranking.against_leader
    contenders = ranking.contenders
    is_baseline_kept = baseline == ranking.default_model != ranking.leader
    if len(contenders) == 1 and not is_baseline_kept:
        if view.metric.target is not None:
            return f"{leader} has the best {view.title}, and the lead is real.", ""
        action = "Keep" if ranking.leader == baseline else "Use"
        if (start := view.selected.decision.start) is not None:
            return (
                f"{action} {leader}: it has had the best {view.title} since {format_time(start)}.",
                "",
            )
        return f"{action} {leader}: it has the best {view.title}, and the lead is real.", ""
    if len(tied := table.filter(rank=1)["predicted"].to_list()) > 1:
        return f"{join_names(tied)} tie for the lead in {view.title}.", "Choose among them by cost."
    if "incomplete" in table["verdict"]:
        return (
            f"{leader} is ahead, but it skipped rows, so its lead is not established.",
            "Get its predictions for those rows before you choose it.",
        )
    if view.metric.target is not None:
        return f"The data cannot separate {join_names(contenders)} by {view.title}.", ""
    if baseline == ranking.default_model:
        return f"Keep {quote_name(baseline)}: no other model is shown to be better.", ""
    # A model that cannot predict some group is no alternative to one that can.
    partial_models = {excluded.model for excluded in view.results.excluded_groups}
    contenders = [name for name in contenders if name not in partial_models] or contenders
    best = quote_name(contenders[0])
    if len(contenders) == 1:
        return f"Use {best}: no model is shown to be better, and the others skip groups.", ""
    advice = f"Choose by cost, or by where each fails. The best guess is {best}."
    if len(contenders) == table.height:
        return f"The data cannot separate {join_names(contenders)}.", advice
    return f"Use {join_names(contenders, 'or')}: the data cannot separate them.", advice


def _format_gap(view: View, gap: float) -> str:
    text = view.format_value(gap)
    return text.replace("%", " points") if view.metric.definition.unit == "fraction" else text


def _describe_gap(view: View, leader: Row) -> str:
    """Return the leader's advantage over its nearest unbeaten model, or over the runner-up."""
    others = view.selected.decision.ranking.against_leader.slice(1)
    is_partial = pl.col("predicted").is_in(
        [excluded.model for excluded in view.results.excluded_groups]
    )
    is_contender = pl.col("predicted").is_in(view.selected.decision.ranking.contenders)
    others = others.sort(~is_contender, is_partial, maintain_order=True)
    other = others.row(0, named=True)
    values = [view.format_value(row["value"]) for row in (leader, other)]
    if values[0] == values[1] or other["verdict"] == "unclear":
        values = [view.format_value(row["value"], digits=4) for row in (leader, other)]
    baseline = view.results.options.baseline
    names = [
        f"{quote_name(name)}{', the baseline,' * (name == baseline)}"
        for name in (leader["predicted"], other["predicted"])
    ]
    scores = f"{names[0]} scores {values[0]}, against {values[1]} for {names[1].removesuffix(',')}."
    if not other["diff"] or math.isnan(other["diff"]):
        return scores
    sign = math.copysign(1, other["diff"])
    gap = f"{scores} The gap is {_format_gap(view, abs(other['diff']))}"
    if other["diff_lo"] is None:
        return f"{gap}. There is too little data to test it."
    low, high = sorted(sign * other[name] for name in ("diff_lo", "diff_hi"))
    low_text, high_text = _format_gap(view, abs(low)), _format_gap(view, high)
    if low >= 0:
        gap += f"; allowing for chance, it is between {low_text} and {high_text}."
    else:
        gap += f"; allowing for chance, it could be up to {high_text}, or {low_text} the other way."
    if low > 0 and other["verdict"] == "unclear":
        if view.metric.target is not None:
            return f"{gap} They differ, but neither is shown to be nearer to the ideal."
        return f"{gap} Among {others.height + 1} models, one such gap can still be chance."
    if low < 0 and other["verdict"] == "worse":
        return f"{gap} As a ratio, the lead is consistent enough to be real."
    return gap


def _describe_other_leaders(view: View) -> list[str]:
    """Return a sentence for each other metric that would choose another model."""
    leader, sentences = view.selected.decision.ranking.leader, []
    named = {leader}
    for other in view.results.by_metric.values():
        ranking = other.decision.ranking
        rank = ranking.leaderboard.filter(predicted=pl.lit(leader))["rank"].item()
        if other.metric.target is None and rank != 1 and ranking.leader not in named:
            named.add(ranking.leader)
            is_real = leader not in ranking.unbeaten_models
            sentences.append(
                f"By {explain_metric(other.metric)}, {quote_name(ranking.leader)} leads instead, "
                f"{'by more than chance' if is_real else 'though that could be chance'}."
            )
    return sentences

"""The models in the order of one metric, and how far the data supports that order."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from polars_regmetrics._analysis.base.context import AnalysisContext
from polars_regmetrics._analysis.base.row_selection import RowSelection
from polars_regmetrics._analysis.scoring import compare
from polars_regmetrics._analysis.scoring.evaluate import (
    evaluate_metrics,
    select_values,
)
from polars_regmetrics._analysis.scoring.rank_models import compute_rank
from polars_regmetrics._definition.metric import Metric
from polars_regmetrics._report.options import CONFIDENCE_LEVEL

_IS_LEVEL = pl.col("kind") != "spike"
IS_LASTING = _IS_LEVEL & (
    pl.col("start") == pl.col("start").filter(_IS_LEVEL).max().over("predicted", "metric")
)
"""Of the rows of `detect_changes`, those that no later level follows."""

_MIN_RELATIVE_GAP = 0.1  # The least rise that is an incident.
_PAIRED_SCHEMA = pl.Schema(
    {
        "predicted": pl.String(),
        **dict.fromkeys(["diff", "diff_lo", "diff_hi", "q_value"], pl.Float64()),
        "verdict": pl.String(),
    }
)


@dataclass(frozen=True, eq=False)
class Ranking:
    """Both tables list the models in order, each with its difference from the model `against`."""

    leaderboard: pl.DataFrame
    """Against the baseline or, without one, the leader."""
    against_leader: pl.DataFrame

    @property
    def leader(self) -> str:
        """The model with the best value."""
        return str(self.leaderboard["predicted"][0])

    @property
    def unbeaten_models(self) -> Sequence[str]:
        """The other models, over which the leader's advantage is not significant."""
        return self.against_leader.filter(pl.col("verdict") != "worse")["predicted"].to_list()

    @property
    def contenders(self) -> Sequence[str]:
        """The leader and the unbeaten models, but none that ranks below a beaten one.

        Such a model is unbeaten only because its errors vary more.
        """
        is_beaten = (pl.col("verdict") == "worse").fill_null(False)
        return self.against_leader.filter(~is_beaten.cum_max())["predicted"].to_list()

    @property
    def default_model(self) -> str:
        """The baseline, unless a model is shown to be better than it, and then the leader."""
        against = str(self.leaderboard["against"][0])
        is_kept = against in self.unbeaten_models and "better" not in self.leaderboard["verdict"]
        return against if is_kept else self.leader


class Decision(NamedTuple):
    """The `ranking` to act on: that of the rows from `start`, or of all rows."""

    ranking: Ranking
    start: Any = None


def find_last_change(tables: Mapping[str, pl.DataFrame], metric: Metric, ranking: Ranking) -> Any:
    """Return the start of the last lasting change, if it could alter the choice of a model."""
    if ranking.leaderboard.height < 2 or metric.target is not None or "trends" not in tables:
        return None
    steps = tables["trends"].filter(IS_LASTING, metric=pl.lit(metric.name), kind="step")
    levels = ranking.leaderboard.join(steps, "predicted", "left", maintain_order="left")
    losses = metric.to_loss(levels["value_right"].fill_null(levels["value"]))
    own = losses.head(len(ranking.contenders)).to_numpy()
    is_altered = losses.arg_min() != 0 or np.ptp(own) > _MIN_RELATIVE_GAP * abs(own[0])
    starts = steps["start"].to_list() if is_altered else []
    if "incidents" in tables:
        starts += tables["incidents"].filter(status="ongoing")["start"].to_list()
    return max(starts, default=None)


def rank_values(metric: Metric) -> pl.Expr:
    """Return the rank of the column `value`, from 1 for the best."""
    return compute_rank(metric.to_loss(pl.col("value")))


def build_ranking(
    context: AnalysisContext,
    rows: RowSelection,
    overall: pl.DataFrame,
    baseline: str | None,
    metric: Metric,
) -> Ranking:
    """Rank the models of `context`, whose values on `rows` are in `overall`."""
    if (shared := compare.share_narrowest_levels(context, metric)) is not context:
        overall = evaluate_metrics(shared, None, {metric.name: metric}, CONFIDENCE_LEVEL)
    table = overall.select("predicted", **select_values(metric.name))
    table = table.select(rank_values(metric).alias("rank"), pl.all())
    table = table.sort("rank", nulls_last=True, maintain_order=True)

    def add_differences(against: str) -> pl.DataFrame:
        paired = _PAIRED_SCHEMA.to_frame()
        if table.height > 1:
            pairs = rows.find_skipping_pairs(against)
            paired = compare.compare_models(context, against, None, metric, CONFIDENCE_LEVEL, pairs)
        joined = table.join(
            paired[_PAIRED_SCHEMA.names()], "predicted", "left", maintain_order="left"
        )
        return joined.with_columns(against=pl.lit(against))

    names = [
        table["predicted"][0],
        *([baseline] if baseline and baseline in table["predicted"] else []),
    ]
    tables = context.map_tasks(add_differences, dict.fromkeys(names))
    return Ranking(tables[-1], tables[0])

"""The models in the order of one metric, and how far the data supports that order."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import polars as pl

from polars_regmetrics._analysis.scoring.evaluate import INTERVAL_SUFFIXES
from polars_regmetrics._analysis.scoring.rank_models import compute_rank
from polars_regmetrics._core.columns import to_expr
from polars_regmetrics._definition.metric import Metric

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
    def default_model(self) -> str:
        """The baseline, unless a model is shown to be better than it, and then the leader."""
        against = str(self.leaderboard["against"][0])
        is_kept = against in self.unbeaten_models and "better" not in self.leaderboard["verdict"]
        return against if is_kept else self.leader


def select_values(label: str) -> dict[str, pl.Expr]:
    """Return the column `label` and its interval, named `value`, `value_lo` and `value_hi`."""
    return {f"value{suffix}": to_expr(label + suffix) for suffix in INTERVAL_SUFFIXES}


def rank_values(metric: Metric) -> pl.Expr:
    """Return the rank of the column `value`, from 1 for the best."""
    return compute_rank(metric.to_loss(pl.col("value")))


def build_ranking(
    overall: pl.DataFrame,
    metric: Metric,
    baseline: str | None,
    compare_with: Callable[[str], pl.DataFrame],
) -> Ranking:
    """Rank the models of `overall`. `compare_with` returns `Audit.compare` for a baseline."""
    table = overall.select("predicted", **select_values(metric.name))
    table = table.select(rank_values(metric).alias("rank"), pl.all())
    table = table.sort("rank", nulls_last=True, maintain_order=True)

    def add_differences(against: str) -> pl.DataFrame:
        paired = _PAIRED_SCHEMA.to_frame() if table.height == 1 else compare_with(against)
        paired = paired.select(_PAIRED_SCHEMA.names())
        joined = table.join(paired, on="predicted", how="left", maintain_order="left")
        return joined.with_columns(against=pl.lit(against))

    against_leader = add_differences(leader := table["predicted"][0])
    if baseline is None or baseline == leader or baseline not in table["predicted"]:
        return Ranking(against_leader, against_leader)
    return Ranking(add_differences(baseline), against_leader)

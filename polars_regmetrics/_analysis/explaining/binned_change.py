"""Why a metric moved between two splits, by the one segment column that explains most."""

from collections.abc import Sequence
from functools import partial

import polars as pl

from polars_regmetrics._analysis.base import splits
from polars_regmetrics._analysis.base.context import AnalysisContext
from polars_regmetrics._analysis.explaining.decompose_change import compute_effects
from polars_regmetrics._analysis.scoring.evaluate import evaluate_groups
from polars_regmetrics._core.columns import Column, to_expr
from polars_regmetrics._core.schema import resolve_column
from polars_regmetrics._definition.metric import Metric
from polars_regmetrics._engine.binning.bins import Binning, build_binning
from polars_regmetrics._engine.binning.profile import ColumnProfile
from polars_regmetrics._engine.planning.grouping import group_by_keys

_MAX_GROUP_COUNT = 200
_MIN_MIX_SHARE = 0.2


class BinnedChange:
    """The effects by one of `profiles`, which is chosen for the `leading` metric."""

    def __init__(
        self,
        context: AnalysisContext,
        split: Column,
        reference: object,
        profiles: Sequence[ColumnProfile],
        leading: Metric,
        min_rows: int,
    ) -> None:
        self._context, self._min_rows = context.with_pooled_rows(), min_rows
        self._split, self._reference = to_expr(split), reference
        dtype = resolve_column(context.schema, split)[1]
        self._in_reference = splits.is_reference(pl.col("split"), dtype, reference)
        binnings = [build_binning(profile, min_label_rows=min_rows) for profile in profiles]
        described = context.map_tasks(lambda x: self._describe_binning(x, leading), binnings)
        _, self._binning, self._hidden_splits = max(described, key=lambda each: each[0])

    def _describe_binning(
        self, binning: Binning, metric: Metric
    ) -> tuple[tuple[float, float], Binning, pl.Series]:
        """Return how much `binning` explains, its large bins, and the splits with a small pool."""
        first = dict([next(iter(self._context.roles.models.items()))])
        cells = evaluate_groups(
            self._context.with_models(first),
            group_by_keys(split=self._split, code=binning.code),
            {"value": metric},
            None,
        ).filter(pl.col("n") > 0)
        n, value, min_rows = pl.col("n"), pl.col("value").fill_nan(None), self._min_rows
        named = [code for code, each in enumerate(binning.bins) if each.where]
        sizes = (
            cells.filter(pl.col("code").is_in(named)).group_by("code").agg(n.min(), total=n.sum())
        )
        large = sizes.filter(n >= min_rows).sort("total", "code", descending=True)
        codes = sorted(large["code"].head(_MAX_GROUP_COUNT))
        pools = cells.filter(~pl.col("code").is_in(codes)).group_by("split").agg(n.sum())
        # Positive on the other splits, and negative on the reference.
        share = n / n.sum().over(self._in_reference) * (1 - 2 * self._in_reference.cast(int))
        by_code = (
            cells.with_columns(share=share)
            .group_by("code")
            .agg(mix=pl.col("share").sum() * value.mean(), total=(pl.col("share") * value).sum())
        )
        mix, total, largest = by_code.select(
            pl.col("mix", "total").sum().abs(),
            largest=(pl.col("total") - pl.col("mix")).abs().max() * (pl.len() - 1) / pl.len(),
        ).row(0)
        score = (mix if mix >= _MIN_MIX_SHARE * total else 0.0, largest or 0.0)
        pooled = binning.select_bins(codes, is_in_memory=self._context.provider.is_in_memory)
        return score, pooled, pools.filter(n < min_rows)["split"]

    def compute_effects(self, metric: Metric, ci: float) -> pl.DataFrame:
        """Return `decompose_change` for each model's split that moved most, with its totals.

        The groups are in `column` and `segment`. A pool under `min_rows` rows is omitted.
        """
        context, split, binning = self._context, self._split, self._binning
        grouping = group_by_keys(split=split, code=binning.code)
        (effects, _), overall = context.run_tasks(
            partial(compute_effects, context, split, self._reference, grouping, metric, ci),
            partial(evaluate_groups, context, group_by_keys(split=split), {"v": metric}, None),
        )
        reference = pl.col("v").filter(self._in_reference).first().over("predicted")
        overall = (
            overall.select(
                "predicted", "split", "n", overall_value="v", overall_reference_value=reference
            )
            .filter(~self._in_reference, pl.col("n") >= self._min_rows)
            .drop("n")
            .sort(
                (pl.col("overall_value") - pl.col("overall_reference_value")).abs(),
                nulls_last=False,
                maintain_order=True,
            )
            .unique("predicted", keep="last")
        )
        labels = [each.label.removeprefix("= ") if each.where else "other" for each in binning.bins]
        table: pl.DataFrame = effects.join(
            overall, ["predicted", "split"], nulls_equal=True, maintain_order="left"
        )
        table = table.with_columns(
            overall_mix_effect=pl.col("mix_effect").sum().over("predicted"),
            column=pl.lit(binning.name),
            segment=pl.Series(labels).gather(table["code"]),
        )
        if len(self._hidden_splits):
            table = table.filter(pl.col("code") < len(labels) - 1)
        return table.select("predicted", "split", "column", "segment", *table.columns[3:-2])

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
        self._binnings = [binning for _, binning in described]
        self._scores = pl.concat(
            scores.with_columns(index=index) for index, (scores, _) in enumerate(described)
        )

    def _describe_binning(self, binning: Binning, metric: Metric) -> tuple[pl.DataFrame, Binning]:
        """Return each model's `mix` and `largest` rate effect, and the pooled `binning`."""
        grouping = group_by_keys(split=self._split, code=binning.code)
        cells = evaluate_groups(self._context, grouping, {"value": metric}, None)
        n, value, min_rows = pl.col("n"), pl.col("value").fill_nan(None), self._min_rows
        cells = cells.filter(n > 0)
        counts = cells.group_by("split", "code").agg(n.min())
        counts = counts.filter(n.sum().over("split") >= min_rows)
        named = [code for code, each in enumerate(binning.bins) if each.where]
        sizes = (
            counts.filter(pl.col("code").is_in(named)).group_by("code").agg(n.min(), total=n.sum())
        )
        large = sizes.filter(n >= min_rows).sort("total", "code", descending=True)
        codes = large["code"].head(_MAX_GROUP_COUNT).to_list()
        # A small pool would disclose its rows, and without it the effects would not add up.
        while codes:
            pools = counts.filter(~pl.col("code").is_in(codes)).group_by("split").agg(n.sum())
            if (pools["n"] >= min_rows).all():
                break
            codes.pop()
        # Positive on the other splits, and negative on the reference.
        share = n / n.sum().over("predicted", self._in_reference)
        by_code = (
            cells.with_columns(share=share * (1 - 2 * self._in_reference.cast(int)))
            .group_by("predicted", "code")
            .agg(mix=pl.col("share").sum() * value.mean(), total=(pl.col("share") * value).sum())
        )
        scores = by_code.group_by("predicted").agg(
            pl.col("mix", "total").sum().abs(),
            largest=(pl.col("total") - pl.col("mix")).abs().max() * (pl.len() - 1) / pl.len(),
        )
        is_in_memory = self._context.provider.is_in_memory
        return scores.fill_null(0), binning.select_bins(sorted(codes), is_in_memory=is_in_memory)

    def compute_effects(self, metric: Metric, ci: float, *, is_mix: bool = False) -> pl.DataFrame:
        """Return each model's effects by its column with the largest effect.

        If `is_mix`, by the one whose mix matters most, for the models where that is another.
        """
        mix = pl.when(pl.col("mix") >= _MIN_MIX_SHARE * pl.col("total")).then("mix").otherwise(0)
        # Rounded, so that the order of a sum does not break a tie.
        first, second = (
            pl.col("index").get(score.round_sig_figs(9).arg_max()).fill_null(0)
            for score in (pl.max_horizontal(mix, "largest").fill_nan(0), mix.fill_nan(0))
        )
        chosen = self._scores.group_by("predicted").agg(first=first, second=second, mix=mix.max())
        if is_mix:
            chosen = chosen.filter(pl.col("first") != pl.col("second"), pl.col("mix") > 0)
        indices = dict(chosen["predicted", "second" if is_mix else "first"].rows())
        tables = self._context.map_tasks(
            lambda index: self._compute_effects(self._binnings[index], metric, ci),
            unique := sorted({*indices.values()}),
        )
        parts = [
            tables[unique.index(indices[name])].filter(predicted=pl.lit(name))
            for name in self._context.roles.models
            if name in indices
        ]
        return pl.concat(parts) if parts else pl.DataFrame()

    def _compute_effects(self, binning: Binning, metric: Metric, ci: float) -> pl.DataFrame:
        """Return `decompose_change` for each model's split that moved most, with its totals.

        The groups are in `column` and `segment`.
        """
        context, split = self._context, self._split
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
        return table.select("predicted", "split", "column", "segment", *table.columns[3:-2])

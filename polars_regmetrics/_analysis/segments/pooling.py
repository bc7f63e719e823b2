"""Each column's labels or bins, with the small ones pooled, as charts and the page list them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import polars as pl

from polars_regmetrics._analysis.base.context import AnalysisContext
from polars_regmetrics._analysis.explaining.distribution import compute_boxes
from polars_regmetrics._analysis.scoring.evaluate import evaluate_groups, select_values
from polars_regmetrics._analysis.segments import candidates
from polars_regmetrics._core.errors import check_number
from polars_regmetrics._core.roles import Model
from polars_regmetrics._definition.metric import Metric
from polars_regmetrics._engine.binning.bins import OTHER_BIN, Bin, Binning, build_binning
from polars_regmetrics._engine.binning.profile import ColumnProfile
from polars_regmetrics._engine.planning.grouping import CELL, GroupingSets

MAX_LISTED_LABELS = 2000

_SCHEMA = pl.Schema(
    dict.fromkeys(["column", "segment", "where", "complement", "description"], pl.String())
    | {"is_listed": pl.Boolean()}
)


@dataclass(frozen=True, eq=False)
class PooledSegments:
    """The `binnings` to group by, and the `descriptions` of their cells as rows of `_SCHEMA`."""

    context: AnalysisContext
    binnings: Sequence[Binning]
    descriptions: Sequence[tuple[object, ...]]

    def add_segments(self, labels: Mapping[str, str]) -> PooledSegments:
        """Return these and further segments, whose `labels` are keyed by their condition."""
        known, binnings, rows = {row[2] for row in self.descriptions}, [], [*self.descriptions]
        for where, label in labels.items():
            if where not in known:
                code = pl.sql_expr(where).fill_null(False).cast(pl.UInt8)
                binnings.append(Binning("", code, [OTHER_BIN, Bin(label, where)]))
                rows += [(None,) * len(_SCHEMA), (None, label, where, None, label, True)]
        context, binnings = candidates.cache_codes(self.context, binnings)
        return PooledSegments(context, [*self.binnings, *binnings], rows)

    def _describe_cells(self, table: pl.DataFrame) -> pl.DataFrame:
        """Return the listed cells of `table`, with their `column`, `segment` and `where`.

        `description` names both the column and the segment. An added segment has no `column`. A
        pool has no `where`, but the SQL of its `complement`.
        """
        descriptions = pl.DataFrame(self.descriptions, _SCHEMA, orient="row")
        return descriptions[table[CELL]].hstack(table).filter("is_listed").drop("is_listed", CELL)

    def evaluate_metrics(self, metrics: Mapping[str, Metric], ci: float) -> dict[str, pl.DataFrame]:
        """Return, for each of `metrics`, its `value` in each segment with the interval."""
        labeled = {f"§{name}": metric for name, metric in metrics.items()}
        table = evaluate_groups(self.context, _group_by_each(self.binnings), labeled, ci)
        table, keys = self._describe_cells(table), [*_SCHEMA.names()[:-1], "predicted", "n"]
        return {name: table.select(*keys, **select_values(f"§{name}")) for name in metrics}

    def compute_boxes(self, models: Mapping[str, Model]) -> pl.DataFrame:
        """Return five quantiles of the errors of `models` in each segment."""
        boxes = compute_boxes(self.context.with_models(models), _group_by_each(self.binnings))
        return self._describe_cells(boxes.sort(CELL, maintain_order=True))


def _group_by_each(binnings: Sequence[Binning]) -> GroupingSets:
    return candidates.group_by_cells(binnings, candidates.list_column_sets(len(binnings), 1))


def pool_segments(
    context: AnalysisContext, profiles: Sequence[ColumnProfile], metric: Metric, min_rows: int
) -> PooledSegments:
    """Return the segments of each column in `profiles`.

    A column's bins under `min_rows` rows are pooled, and so are the best by `metric` beyond
    `MAX_LISTED_LABELS`. A pool under `min_rows` rows would disclose its errors, so it is omitted.
    """
    check_number("min_rows", min_rows, at_least=1, whole=True)
    context, binnings = candidates.cache_codes(
        context, [build_binning(profile, min_label_rows=min_rows) for profile in profiles]
    )
    grouping = _group_by_each(binnings)
    losses = evaluate_groups(context, grouping, {"value": metric}, None)
    losses = losses.group_by(CELL).agg(pl.max("n"), loss=metric.to_loss(pl.col("value")).max())
    pooled, rows = [], []
    for profile, binning, offset in zip(profiles, binnings, grouping.offsets, strict=False):
        cells = losses.with_columns(code=pl.col(CELL) - offset)
        cells = cells.filter(pl.col("code").is_between(0, len(binning.bins) - 1))
        codes = _select_codes(binning, cells, min_rows)
        pooled.append(binning.select_bins(codes, is_in_memory=context.provider.is_in_memory))
        has_pool = cells.filter(~pl.col("code").is_in(codes))["n"].sum() >= min_rows
        rows += _describe_bins(profile, pooled[-1].bins, has_pool=has_pool)
    return PooledSegments(*candidates.cache_codes(context, pooled), rows)


def _select_codes(binning: Binning, cells: pl.DataFrame, min_rows: int) -> list[int]:
    named_codes = [code for code, each in enumerate(binning.bins) if each.where]
    large = cells.filter(pl.col("code").is_in(named_codes), pl.col("n") >= min_rows)
    worst = large.sort("loss", "code", descending=[True, False], nulls_last=True)
    return sorted(worst["code"].head(MAX_LISTED_LABELS))


def _describe_bins(
    profile: ColumnProfile, bins: Sequence[Bin], *, has_pool: bool
) -> list[tuple[object, ...]]:
    """Return the rows of `_SCHEMA`. Only the last of `bins` can be the pool."""
    labels = [each.label.removeprefix("= ") for each in bins]
    pool_label = "other"
    while pool_label in labels[:-1]:
        pool_label += " (pooled)"
    conditions, prefix = [each.where for each in bins if each.where], f"{profile.sql} = "
    if profile.kind == "labels" and (equalities := [c for c in conditions if c.startswith(prefix)]):
        literals = ", ".join(condition.removeprefix(prefix) for condition in equalities)
        conditions = [f"{profile.sql} IN ({literals})", *conditions[len(equalities) :]]
    complement = f"NOT COALESCE({' OR '.join(conditions)}, FALSE)" if conditions else "TRUE"
    return [
        (profile.name, label, each.where, None, f"{profile.name} {each.label}", True)
        if each.where
        else (
            profile.name,
            pool_label,
            None,
            complement,
            f"{profile.name} is any other" if conditions else f"{profile.name} has any value",
            has_pool,
        )
        for each, label in zip(bins, labels, strict=True)
    ]

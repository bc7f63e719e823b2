"""The segments that a report lists: each column's labels or bins, and those that were found."""

from collections.abc import Mapping, Sequence

import polars as pl

from polars_regmetrics._analysis.base.context import AnalysisContext
from polars_regmetrics._analysis.scoring.evaluate import evaluate_groups
from polars_regmetrics._analysis.segments import candidates
from polars_regmetrics._definition.metric import Metric
from polars_regmetrics._engine.binning.bins import OTHER_BIN, Bin, Binning, build_binning
from polars_regmetrics._engine.binning.profile import ColumnProfile
from polars_regmetrics._engine.planning.grouping import CELL

MAX_LISTED_LABELS = 2000

_SCHEMA = pl.Schema(
    dict.fromkeys(["column", "segment", "where", "complement", "description"], pl.String())
    | {"is_listed": pl.Boolean()}
)


class SegmentTables:
    """The `grouping` by each of `columns` and by each of the `found` labels, keyed by condition.

    A column's bins under `min_rows` rows are pooled, and so are the best by `metric` beyond
    `MAX_LISTED_LABELS`. A pool under `min_rows` rows would disclose its errors, so it is omitted.
    """

    def __init__(
        self,
        context: AnalysisContext,
        profiles: Sequence[ColumnProfile],
        metric: Metric,
        min_rows: int,
        found: Mapping[str, str],
    ) -> None:
        context, binnings = candidates.cache_codes(
            context, [build_binning(profile, min_label_rows=min_rows) for profile in profiles]
        )
        grouping = candidates.group_by_cells(
            binnings, candidates.list_column_sets(len(binnings), 1)
        )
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
        known = {row[2] for row in rows}
        for where, label in found.items():
            if where not in known:
                code = pl.sql_expr(where).fill_null(False).cast(pl.UInt8)
                pooled.append(Binning("", code, [OTHER_BIN, Bin(label, where)]))
                rows += [(None,) * len(_SCHEMA), (None, label, where, None, label, True)]
        context, pooled = candidates.cache_codes(context, pooled)
        self.provider = context.provider
        self.grouping = candidates.group_by_cells(
            pooled, candidates.list_column_sets(len(pooled), 1)
        )
        self._descriptions = pl.DataFrame(rows, _SCHEMA, orient="row")

    def describe_cells(self, table: pl.DataFrame) -> pl.DataFrame:
        """Return the listed cells of `table`, with their `column`, `segment` and `where`.

        `description` names both the column and the segment. A found segment has no `column`. A
        pool has no `where`, but the SQL of its `complement`.
        """
        described = self._descriptions[table[CELL]].hstack(table)
        return described.filter("is_listed").drop("is_listed", CELL)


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

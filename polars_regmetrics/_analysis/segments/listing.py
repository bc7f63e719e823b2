"""Metrics for every segment of some columns."""

from collections.abc import Mapping, Sequence

import numpy as np
import polars as pl

from polars_regmetrics._analysis.base.context import AnalysisContext
from polars_regmetrics._analysis.scoring.evaluate import evaluate_groups, list_result_columns
from polars_regmetrics._analysis.segments import candidates
from polars_regmetrics._core.columns import Columns
from polars_regmetrics._core.errors import check_number
from polars_regmetrics._definition.metric import Metric
from polars_regmetrics._engine.binning.bins import Binning, build_binning
from polars_regmetrics._engine.planning.grouping import CELL, GroupingSets

DESCRIPTION_SCHEMA = pl.Schema(
    {"segment": pl.String(), "where": pl.String(), "columns": pl.List(pl.String)}
)


def evaluate_segments(
    context: AnalysisContext,
    columns: Columns,
    depth: int,
    metrics: Mapping[str, Metric],
    ci: float | None,
    min_rows: int,
) -> pl.DataFrame:
    """See `Audit.segments`."""
    check_number("min_rows", min_rows, at_least=0, whole=True)
    list_result_columns(metrics, ci, DESCRIPTION_SCHEMA)
    names = candidates.list_segment_names(context.schema, columns)
    reads_time = ci is not None and context.uses_time_dependence
    context = context.cache_inputs(metrics.values(), names, reads_time=reads_time)
    found = candidates.build_segment_profiles(context, columns, depth)
    context, binnings = candidates.cache_codes(
        found.context, list(map(build_binning, found.profiles))
    )
    candidates.check_search_size([len(binning.bins) for binning in binnings], depth)
    grouping = candidates.group_by_cells(
        binnings, candidates.list_column_sets(len(binnings), depth)
    )
    table = evaluate_groups(context, grouping, metrics, ci)
    # Rows that a model skipped count, so that skipping cannot hide a segment.
    table = table.filter(pl.col("n") + pl.col("n_unpredicted") >= min_rows)
    table = _describe_cells(grouping, binnings, table[CELL]).hstack(table.drop(CELL))
    return context.restrict_segments(table)


def _describe_cells(
    grouping: GroupingSets, binnings: Sequence[Binning], cells: pl.Series
) -> pl.DataFrame:
    """Return the label, the condition and the columns of each of the sorted `cells`."""
    descriptions = [
        pl.DataFrame(
            [binning.describe_range(index, index) for index in range(len(binning.bins))],
            ["label", "where"],
            orient="row",
        )
        for binning in binnings
    ]
    by_set = np.split(cells.to_numpy(), np.searchsorted(cells.to_numpy(), grouping.offsets[1:]))
    tables = [pl.DataFrame(schema=DESCRIPTION_SCHEMA)]
    for columns, offset, set_cells in zip(grouping.sets, grouping.offsets, by_set, strict=False):
        codes = np.unravel_index(set_cells - offset, [grouping.sizes[c] for c in columns])
        first, *others = (descriptions[c][code] for c, code in zip(columns, codes, strict=True))
        label, where = first["label"], first["where"]
        for other in others:
            label, where = label + " & " + other["label"], where + " AND " + other["where"]
        names = pl.Series([[binnings[c].name for c in columns]]).new_from_index(0, len(set_cells))
        tables.append(pl.DataFrame({"segment": label, "where": where, "columns": names}))
    return pl.concat(tables)

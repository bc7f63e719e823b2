"""Exact order statistics in bounded memory, by radix selection.

Floats sort as their bits do. One scan counts each group's rows by their leading bits, which gives
the bucket of each requested value. The next scan reads only those buckets, by further bits or, once
few rows remain, by value. Counts merge, so this runs on Dask too.
"""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import polars as pl

from polars_regmetrics._core import quantile_rule
from polars_regmetrics._core.arrays import Array, ignore_float_errors
from polars_regmetrics._engine import backends
from polars_regmetrics._engine.backends.query import ScanQuery
from polars_regmetrics._engine.binning.histogram import (
    MANTISSA_BITS,
    compute_bucket,
    compute_coarse_bucket,
)
from polars_regmetrics._engine.execution.dataset import Dataset
from polars_regmetrics._engine.execution.grouping import (
    add_keys,
    aggregate_groups,
    aggregate_whole_groups,
)
from polars_regmetrics._engine.planning.grouping import Grouping, GroupKeys
from polars_regmetrics._engine.planning.specs import ROW_COUNT, AggregateSpec, OrderStatistic
from polars_regmetrics._engine.state.merge import join_new_columns

_BUCKET, _PARENT_BUCKET, _NODE, _WEIGHT = "§bucket", "§parent", "§node", "§weight"

_MAX_SORTED_ROWS = 500_000
_MAX_SELECTED_ROWS = 2**22  # One unweighted statistic needs no full sort.
_MAX_SORTED_ROWS_PER_GROUP = 2000
_MAX_STREAMED_ROWS_PER_GROUP = 200
_MAX_TRANSFERRED_ROWS = 2000

_logger = logging.getLogger("polars_regmetrics")


@dataclass(frozen=True, eq=False)
class Sample:
    """The values to sort, their weights, and the condition for a row to be used."""

    value: pl.Expr
    weight: pl.Expr | None
    condition: pl.Expr | None

    @property
    def masked_value(self) -> pl.Expr:
        """The value, or null on a row that is not used."""
        return self.value if self.condition is None else pl.when(self.condition).then(self.value)


def compute_order_statistics(
    dataset: Dataset,
    grouping: Grouping,
    query: ScanQuery,
    sample: Sample,
    statistics: Sequence[OrderStatistic],
    groups: pl.DataFrame,
) -> pl.DataFrame:
    """Return one column for each of `statistics`, with one row for each row of `groups`."""
    frame, is_in_memory = dataset.source.frame, dataset.is_in_memory
    if (
        isinstance(frame, pl.DataFrame)
        and isinstance(grouping, GroupKeys)
        and sample.weight is None
        and backends.may_compile(frame)
    ):
        keyed = add_keys(replace(query, sums={"value": sample.masked_value}), grouping.expressions)
        keys = [groups[name] for name in grouping.key_names]
        if selector := backends.open_selector(dataset.bind_query(keyed), frame, keys):
            _logger.debug("Order statistics ran by compiled selection.")
            totals = groups.with_columns(row_count=selector.row_counts.astype(float))
            return _interpolate_statistics(statistics, totals, selector.find_values)
    group_limit = _MAX_SORTED_ROWS_PER_GROUP if is_in_memory else _MAX_STREAMED_ROWS_PER_GROUP
    is_selection = is_in_memory and len(statistics) == 1 and sample.weight is None
    limit = max(_MAX_SELECTED_ROWS if is_selection else _MAX_SORTED_ROWS, group_limit * len(groups))
    if dataset.is_local and float(groups[ROW_COUNT.key].sum()) <= limit:
        _logger.debug("Order statistics ran by sorting.")
        return _sort_each_group(dataset, grouping, query, sample, statistics, groups)
    _logger.debug("Order statistics ran by radix selection.")
    return RadixSelector(dataset, grouping, query, sample, groups).select_statistics(statistics)


def _sort_each_group(
    dataset: Dataset,
    grouping: Grouping,
    query: ScanQuery,
    sample: Sample,
    statistics: Sequence[OrderStatistic],
    groups: pl.DataFrame,
) -> pl.DataFrame:
    value, weight, key_names = sample.masked_value, sample.weight, grouping.key_names
    if sample.condition is not None and weight is not None:
        weight = pl.when(sample.condition).then(weight)
    position_keys, aggregates = [], {}
    for statistic in statistics:
        position: float | pl.Expr
        if isinstance(statistic.position, AggregateSpec):
            position_keys.append(statistic.position.key)
            position = statistic.position.column.first()
        else:
            position = statistic.position
        aggregates[statistic.key] = (
            quantile_rule.compute_kth_largest(value, position)
            if statistic.is_rank and isinstance(position, pl.Expr)
            else quantile_rule.compute_quantile(value, weight, position)
        )
    if position_keys:
        names = key_names if query.parameters is None else query.parameters.columns
        parameters = groups.select(list(dict.fromkeys([*names, *position_keys])))
        query = replace(query, parameters=parameters, join_keys=key_names)
    table = aggregate_whole_groups(dataset, grouping, query, aggregates)
    if key_names:
        table = join_new_columns(groups.select(key_names), table, key_names)
    return table.select(list(aggregates))


def _find_position(
    statistic: OrderStatistic, *, is_weighted: bool
) -> quantile_rule.QuantilePosition:
    position, row_count = statistic.position, pl.col("row_count")
    level = position.column if isinstance(position, AggregateSpec) else pl.lit(float(position))
    if statistic.is_rank:
        return quantile_rule.find_rank_position(level, row_count)
    if is_weighted:
        return quantile_rule.find_weighted_position(level, row_count, pl.col("weight"))
    return quantile_rule.find_linear_position(level, row_count)


def _interpolate_statistics(
    statistics: Sequence[OrderStatistic],
    totals: pl.DataFrame,
    find_values: Callable[[Array, Array], Array],
) -> pl.DataFrame:
    """Return one column for each of `statistics`, given each group's `row_count` and any `weight`.

    `find_values` takes groups and targets, and returns the first value whose cumulative weight
    exceeds each.
    """
    positions = [
        totals.select_seq(**_find_position(s, is_weighted="weight" in totals)._asdict())
        for s in statistics
    ]
    targets = np.array([p[side].to_numpy() for p in positions for side in ("lower", "upper")])
    has_rows = totals["row_count"] > 0
    is_defined, values = np.isfinite(targets) & has_rows.to_numpy(), np.full(targets.shape, np.nan)
    if is_defined.any():
        values[is_defined] = find_values(np.nonzero(is_defined)[1], targets[is_defined])
    columns = {
        statistic.key: _compute_interpolation(lower, upper, position["fraction"].to_numpy())
        for statistic, position, lower, upper in zip(
            statistics, positions, values[::2], values[1::2], strict=True
        )
    }
    return pl.DataFrame(columns).select_seq(pl.when(has_rows).then(pl.all()).name.keep())


class RadixSelector:
    """Finds several order statistics of one sample. A node is a group, and later a bucket."""

    def __init__(
        self,
        dataset: Dataset,
        grouping: Grouping,
        query: ScanQuery,
        sample: Sample,
        groups: pl.DataFrame,
    ) -> None:
        self._dataset, self._grouping, self._query = dataset, grouping, query
        self._sample, self._groups = sample, groups
        self._keys = groups.select(grouping.key_names) if grouping.key_names else None
        row_limit = _MAX_SORTED_ROWS if dataset.is_local else _MAX_TRANSFERRED_ROWS
        self._max_remaining_rows = max(row_limit, 20 * groups.height)
        # Finer buckets leave fewer rows for the next scan, but their table must stay small.
        mantissa_bits = int(np.clip(math.log2(2000 / max(groups.height, 1)), 0, 8))
        self._bit_shift = MANTISSA_BITS - mantissa_bits

    def select_statistics(self, statistics: Sequence[OrderStatistic]) -> pl.DataFrame:
        """Return one column for each of `statistics`."""
        bucket = compute_coarse_bucket(self._sample.value, self._bit_shift)
        counts = self._count_buckets(self._query, bucket, is_by_group=True)
        row_counts, weights = (
            np.bincount(counts[_NODE], counts[name], self._groups.height)
            for name in (ROW_COUNT.key, _WEIGHT)
        )
        totals = self._groups.with_columns(row_count=row_counts)
        totals = totals if self._sample.weight is None else totals.with_columns(weight=weights)
        return _interpolate_statistics(
            statistics, totals, partial(self._find_values, counts, bucket)
        )

    def _count_buckets(
        self, query: ScanQuery, bucket: pl.Expr, *, is_by_group: bool
    ) -> pl.DataFrame:
        """Return the row count and weight by node and `bucket`, sorted."""
        sample = self._sample
        if sample.condition is not None:
            bucket = pl.when(sample.condition).then(bucket)
        sums = {} if sample.weight is None else {_WEIGHT: sample.weight.fill_null(0.0)}
        keys = {_BUCKET: bucket} if is_by_group else {_NODE: pl.col(_NODE), _BUCKET: bucket}
        query = replace(query, keys=keys, sums=sums)
        counts = aggregate_groups(self._dataset, self._grouping, query).drop_nulls(_BUCKET)
        if is_by_group and self._keys is None:
            counts = counts.with_columns(pl.lit(0).alias(_NODE))
        elif is_by_group and self._keys is not None:
            indexed = self._keys.with_row_index(_NODE)
            counts = counts.join(indexed, on=self._keys.columns, nulls_equal=True)
        weight = pl.col(_WEIGHT if sums else ROW_COUNT.key).alias(_WEIGHT)
        return counts.select(_NODE, _BUCKET, ROW_COUNT.key, weight).sort(_NODE, _BUCKET)

    def _find_values(
        self, counts: pl.DataFrame, bucket: pl.Expr, group_indices: Array, targets: Array
    ) -> Array:
        """Return, for each group and target, the first value whose cumulative weight exceeds it."""
        nodes, bit_shift, value = group_indices, self._bit_shift, self._sample.value
        while True:
            indices, targets = _find_buckets(counts, nodes, targets)
            if not bit_shift:
                return counts[_BUCKET].gather(indices).to_numpy()
            selected, first, nodes = np.unique(indices, return_index=True, return_inverse=True)
            query = self._filter_buckets(
                bucket, counts[_BUCKET].gather(selected), group_indices[first]
            )
            remaining_rows = float(counts[ROW_COUNT.key].gather(selected).sum())
            step = int(np.clip(math.log2(self._max_remaining_rows / 5 / len(selected) + 1), 6, 16))
            bit_shift = (
                0 if remaining_rows <= self._max_remaining_rows else max(bit_shift - step, 0)
            )
            bucket = compute_bucket(value, bit_shift) if bit_shift else value
            counts = self._count_buckets(query, bucket, is_by_group=False)

    def _filter_buckets(
        self, bucket: pl.Expr, selected: pl.Series, group_indices: Array
    ) -> ScanQuery:
        """Return the query for the rows in the `selected` buckets, each with its `_NODE`."""
        query, key_names, parent = self._query, self._grouping.key_names, pl.col(_PARENT_BUCKET)
        per_group = query.parameters if query.parameters is not None else self._keys
        nodes = pl.DataFrame({_PARENT_BUCKET: selected}).with_row_index(_NODE)
        parameters = nodes if per_group is None else nodes.hstack(per_group[group_indices])
        if query.parameters is not None:
            # The value depends on its group's parameters, so the bucket is known after the join.
            return replace(query, parameters=parameters, post_join_filter=bucket == parent)
        return replace(
            query,
            derived={**query.derived, _PARENT_BUCKET: bucket},
            # Where the groups are similar, this cheap test keeps most rows out of the join.
            pre_join_filter=parent.is_in(selected.unique().implode()),
            parameters=parameters,
            join_keys=[*key_names, _PARENT_BUCKET],
        )


def _find_buckets(counts: pl.DataFrame, nodes: Array, targets: Array) -> tuple[Array, Array]:
    """Return each node's first bucket that exceeds its target, and the target within the bucket."""
    cumulative = counts.select(pl.col(_WEIGHT).cum_sum().over(_NODE)).to_series().to_numpy()
    all_nodes = counts[_NODE].to_numpy()
    # Complex numbers sort by their real part first, so one search covers every node.
    sort_keys = all_nodes + 1j * np.nan_to_num(cumulative)
    indices = np.searchsorted(sort_keys, nodes + 1j * targets, side="right")
    indices = np.minimum(indices, np.searchsorted(all_nodes, nodes, side="right") - 1)
    return indices, targets - (cumulative - counts[_WEIGHT].to_numpy())[indices]


@ignore_float_errors
def _compute_interpolation(lower: Array, upper: Array, fraction: Array) -> Array:
    return np.where(
        (lower == upper) | np.isneginf(lower), lower, lower + fraction * (upper - lower)
    )

"""What identifies one forecast, in a long table, a wide one, a join and a hierarchy."""

from collections.abc import Collection, Sequence

import numpy as np
import polars as pl

from polars_regmetrics._core.arrays import Array
from polars_regmetrics._core.columns import Frame, to_expr
from polars_regmetrics._core.errors import InputError, format_key
from polars_regmetrics._core.roles import Roles
from polars_regmetrics._core.schema import is_label_dtype, resolve_column, resolve_float
from polars_regmetrics._core.validity import has_nonzero_weight

_WORD_BITS = 64


def build_duplicate_error(key: pl.DataFrame, fix: str) -> InputError:
    """Return the error that several rows have the first row of `key`."""
    return InputError(
        f"There are several forecasts for {format_key(key)}, which would count twice. Remove the "
        f"duplicates, {fix}."
    )


def normalize_key(name: str, dtype: pl.DataType) -> pl.Expr:
    """Return the key `name` without rounding noise, letter case, padding and leading zeros."""
    key = to_expr(name)
    if dtype.is_float():
        return pl.when(key == key.round()).then(key).otherwise(key.round_sig_figs(7))
    if is_label_dtype(dtype):
        text = key.cast(pl.String).str.strip_chars().str.strip_chars_end(".")
        return text.str.to_lowercase().str.strip_chars_start("0")
    return key


def _count_distinct(hashes: Array) -> int:
    return pl.Series(hashes).n_unique()


def select_keys(
    rows: pl.DataFrame,
    required_names: Sequence[str],
    other_names: Sequence[str],
    slot_names: Sequence[str],
    shared_names: Collection[str],
) -> list[str]:
    """Return `required_names`, and those of `other_names` that do not only describe a row.

    A forecast has one row for each value of `slot_names`, such as the model and the level, and one
    value of each of `shared_names`. A column describes a row if both hold without it.
    """
    names = [*required_names, *other_names]
    if not other_names:
        return names
    # A sum of hashes is that of a composite key, from which a column can be subtracted.
    hashes = {
        name: rows[name].hash(seed).to_numpy()
        for seed, name in enumerate(dict.fromkeys([*names, *slot_names, *shared_names]))
    }
    zeros = np.zeros(rows.height, np.uint64)
    key, slot = (sum((hashes[name] for name in each), zeros) for each in (names, slot_names))
    slot_sizes = pl.Series(slot).unique_counts()
    if _count_distinct(key) == slot_sizes.max() or _count_distinct(key + slot) < rows.height:
        return names  # Every forecast is as complete as it can be, or has a duplicate.

    def is_valid(key: Array) -> bool:
        masks = {name: rows[name].is_not_null().to_numpy() for name in shared_names}
        return _count_distinct(key + slot) == rows.height and all(
            _count_distinct(key[mask]) == _count_distinct((key + hashes[name])[mask])
            for name, mask in masks.items()
        )

    def rank_column(name: str) -> tuple[float, bool, bool]:
        """Return how unlike a key the column is. The values of a key recur in every slot."""
        cells = pl.DataFrame({"slot": slot, "value": hashes[name]}).unique()
        spread = cells["value"].n_unique() / cells["slot"].unique_counts().to_numpy().max()
        return spread, rows[name].has_nulls(), rows[name].dtype.is_float()

    # Of two equal columns, the later one is the more likely to be a description.
    for name in sorted(other_names, key=rank_column)[::-1]:
        if is_valid(coarser := key - hashes[name]):
            key = coarser
    count = _count_distinct(key)
    return [name for name in names if _count_distinct(key + hashes[name]) == count]


def _has_repeated_times(rows: pl.LazyFrame, names: Sequence[str], time_name: str) -> bool:
    """Return whether a time occurs twice within `names`. It takes a bit of memory for each row."""
    time, index = to_expr(time_name), pl.col("§index")
    times = rows.select(time).unique().collect().sort(time).with_row_index("§index")
    bit = pl.lit(2, pl.UInt64).pow(index % _WORD_BITS)
    words = rows.join(times.lazy(), time, build_side="force_right").group_by(
        *map(to_expr, names), (index // _WORD_BITS).alias("§word")
    )
    counts = words.agg(**{"§rows": pl.len(), "§bits": bit.bitwise_or()})
    is_repeated = pl.col("§rows") > pl.col("§bits").bitwise_count_ones()
    return bool(counts.select(is_repeated.any()).collect().item())


def check_unique_forecasts(
    frame: Frame, roles: Roles, key_names: Sequence[str], other_names: Sequence[str], fix: str
) -> None:
    """Raise InputError if two rows of a backtest are one forecast.

    The series, the time, the cutoff and `key_names` identify a forecast. Where a table repeats
    those by design, it may have several observations at a time, or `other_names` tell rows apart.
    """
    assert roles.time is not None
    schema, backtest = frame.collect_schema(), roles.backtest
    time_name = resolve_column(schema, roles.time)[0]
    dates = [] if backtest.forecast_date is None else [backtest.forecast_date]
    names = [n for n in dict.fromkeys([*backtest.series, *dates, *key_names]) if n != time_name]
    rows = frame.lazy().filter(roles.build_prediction_mask())
    if roles.weight is not None:
        rows = rows.filter(has_nonzero_weight(resolve_float(schema, roles.weight)))
    value = to_expr(
        next(iter(roles.models.values())).columns[0] if roles.actual is None else roles.actual
    )
    rows = rows.with_columns(value.alias("§value"), to_expr(roles.time).alias(time_name))
    rows = rows.drop_nulls(dates) if dates else rows
    if not _has_repeated_times(rows, names, time_name):
        return
    rows, keys = rows.drop_nulls(time_name), list(map(to_expr, [*names, time_name]))
    value, size = pl.col("§value"), pl.col("§rows")
    cells = (
        rows.group_by(keys)
        .agg(**{"§rows": pl.len(), "§is_varying": value.min() < value.max()})
        .collect()
    )
    row_count, repeated = cells["§rows"].sum(), cells.filter(size > 1)
    is_common, has_cutoff = 2 * repeated["§rows"].sum() > row_count, backtest.cutoff is not None
    has_observations = repeated["§is_varying"].any()
    if is_common and has_observations and not has_cutoff:
        return
    if other_names and (is_common or not has_cutoff):
        # A row number or a timestamp tells apart any rows, and so shows nothing about equal ones.
        counts = rows.select(to_expr(name).n_unique() for name in other_names).collect()
        keys += (to_expr(c.name) for c in counts if has_observations or c.item() < row_count)
        repeated = rows.group_by(keys).len("§rows").filter(size > 1).collect()
    if repeated.height:
        identity = [*names, time_name]
        raise build_duplicate_error(repeated[identity].sort(identity), fix)

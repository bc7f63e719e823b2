"""The distribution of one column, in a size that does not grow with the rows."""

from dataclasses import dataclass
from typing import Literal

import polars as pl

from polars_regmetrics._core.schema import is_label_dtype


@dataclass(frozen=True, eq=False)
class ColumnProfile:
    """A column's sorted `values`, without null and NaN, and the number of rows that have each."""

    value: pl.Expr
    values: pl.Series
    row_counts: pl.Series
    has_null: bool
    has_nan: bool
    is_exact: bool
    """False where each of `values` stands for a bucket."""
    kind: Literal["labels", "numbers", "periods"] = "numbers"
    name: str = ""
    sql: str = ""
    """The SQL for `value`."""
    is_in_memory: bool = False
    has_stable_codes: bool = False
    """Whether `value` has the same physical codes in every scan."""
    is_single_precision: bool = False
    unit: str = ""
    period: str = ""

    @property
    def distinct_count(self) -> int:
        """The number of values, counting null and NaN."""
        return len(self.values) + self.has_null + self.has_nan


def supports_segments(dtype: pl.DataType) -> bool:
    """Return whether a column of `dtype` can be cut into segments."""
    return is_label_dtype(dtype) or dtype.is_numeric() or dtype.is_temporal()

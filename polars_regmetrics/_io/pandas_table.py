"""A pandas table, converted to Polars one column at a time."""

import sys
from collections.abc import Collection, Hashable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import polars as pl

from polars_regmetrics._io.time_zones import find_time_zone

_SAMPLE_ROW_COUNT = 100
# A wide table has mostly these, and a lookup is much faster than a conversion.
_COMMON_DTYPES = frozendict(
    float64=pl.Float64(), float32=pl.Float32(), int64=pl.Int64(), bool=pl.Boolean(), str=pl.String()
)
_CONVERSION_ERRORS = (
    ValueError,
    TypeError,
    OverflowError,
    NotImplementedError,
    pl.exceptions.PolarsError,
    pl.exceptions.PanicException,
)


def _get_pandas() -> Any:
    """Return the pandas module if the caller imported it. It is not a dependency."""
    return sys.modules.get("pandas")


def is_pandas_table(data: object) -> bool:
    """Return whether `data` is a pandas DataFrame, or an instance of a subclass."""
    return _get_pandas() is not None and isinstance(data, _get_pandas().DataFrame)


def _format_label(label: Hashable) -> str:
    """Return the column name for a pandas `label`, such as 0 or ("sales", "")."""
    if isinstance(label, tuple) and label and all(level == "" for level in label[1:]):
        return str(label[0])
    return str(label)


def _is_period(column: Any) -> bool:
    return isinstance(column.dtype, _get_pandas().PeriodDtype)


def _is_datetime(column: Any) -> bool:
    if column.dtype == object:
        return _get_pandas().api.types.infer_dtype(column) in ("date", "datetime")
    return bool(column.dtype.kind == "M")


def _iterate_columns(table: Any) -> Iterator[tuple[str, Any]]:
    """Yield the name and values of each index level that holds data, and of each column."""
    index, names = table.index, [_format_label(label) for label in table.columns]
    columns = [column for _, column in table.items()]
    for position, label in enumerate(index.names):
        level = index.get_level_values(position)
        name = _format_label(label)
        if label is None:
            # Unnamed numbers are row positions, and an unnamed time yields to a date column.
            is_time = _is_datetime(level) or _is_period(level)
            if level.dtype.kind in "iuf" or (is_time and _has_varying_datetime(columns)):
                continue
            name = f"level_{position}" if index.nlevels > 1 or "index" in names else "index"
        if name not in names:
            yield name, _get_pandas().Series(level, index=index, copy=False)
    yield from zip(names, columns, strict=True)


def _has_varying_datetime(columns: Collection[Any]) -> bool:
    return any(_is_datetime(column) and column.nunique() > 1 for column in columns)


def _get_named_columns(table: Any) -> dict[str, Any]:
    """Give each column a distinct name. Different columns that share a name are numbered."""
    groups: dict[str, list[Any]] = {}
    for name, column in _iterate_columns(table):
        group = groups.setdefault(name, [])
        if not any(column.equals(other) for other in group):
            group.append(column)
    return {
        f"{name} ({number})" if len(group) > 1 else name: column
        for name, group in groups.items()
        for number, column in enumerate(group, 1)
    }


def _list_categories(column: Any) -> pl.Series:
    """Return the categories as an Enum in their order, or as their values if they sort alike."""
    categories = column.dtype.categories
    is_sorted = not column.dtype.ordered or categories.is_monotonic_increasing
    if categories.dtype.kind in "biufmM" and is_sorted:
        return _convert_column(categories.to_series())
    labels = list(map(str, categories.tolist() if categories.dtype.kind == "O" else categories))
    return pl.Series(labels, dtype=pl.Enum(list(dict.fromkeys(labels))))


def _convert_categories(column: Any) -> pl.Series:
    codes = pl.Series(column.array.codes)
    return _list_categories(column).gather(codes.set(codes < 0, None))


def _convert_periods(column: Any) -> pl.Series:
    """Convert each period to its start: a Date, unless the period is shorter than a day."""
    starts = _convert_column(column.dt.start_time)
    return starts.cast(pl.Date) if column.array.freqstr.lstrip("0123456789").isupper() else starts


def _convert_offset_times(column: Any) -> pl.Series:
    """Convert datetimes with fixed UTC offsets to a named time zone that has those offsets."""
    pandas = _get_pandas()
    if column.dtype == object:
        local_times = pandas.to_datetime(column.map(lambda t: t.replace(tzinfo=None), "ignore"))
    else:
        local_times = column.dt.tz_localize(None)
    instants = pl.from_pandas(pandas.to_datetime(column, utc=True))
    times = pl.LazyFrame({"instant": instants, "local": pl.from_pandas(local_times)})
    zone = find_time_zone(times, pl.col("instant"), pl.col("local"))
    return pl.Series(instants).dt.convert_time_zone(zone)


def _convert_column(column: Any) -> pl.Series:
    """Convert `column`, to text if Polars has no dtype for it. NaN becomes null."""
    pandas = _get_pandas()
    if isinstance(column.dtype, pandas.SparseDtype):
        column = column.sparse.to_dense()
    if isinstance(column.dtype, pandas.IntervalDtype | pandas.PeriodDtype):
        column = column.astype("category")
    if isinstance(column.dtype, pandas.CategoricalDtype):
        return _convert_categories(column)
    # PyArrow would read an integer among dates as a day count.
    if column.dtype == object and pandas.api.types.infer_dtype(column) == "mixed-integer":
        return _convert_to_text(column)
    try:
        converted = pl.Series(pl.from_pandas(column.rename("")))
        if not isinstance(converted.dtype, pl.BaseExtension):
            return converted
    except _CONVERSION_ERRORS:
        if _is_datetime(column):
            with suppress(*_CONVERSION_ERRORS):
                return _convert_offset_times(column)
    return _convert_to_text(column)


def _convert_to_text(column: Any) -> pl.Series:
    cells = zip(column, column.isna(), strict=True)
    return pl.Series([None if is_null else str(cell) for cell, is_null in cells], dtype=pl.String)


def _infer_dtype(column: Any) -> pl.DataType:
    """Return the dtype that `_convert_column` gives, converting few rows where possible."""
    if (dtype := _COMMON_DTYPES.get(column.dtype.name)) is not None:
        return dtype
    if isinstance(column.dtype, _get_pandas().CategoricalDtype):
        return _list_categories(column).dtype
    sample = column.iloc[:_SAMPLE_ROW_COUNT]
    if column.dtype == object:
        if sample.isna().all():
            sample = column.dropna().iloc[:_SAMPLE_ROW_COUNT]
        # Any mixture that includes text becomes text.
        if any(isinstance(cell, str) for cell in sample):
            return pl.String()
        infer_kind = _get_pandas().api.types.infer_dtype
        if (kind := infer_kind(column)) != infer_kind(sample) or kind == "datetime":
            sample = column
    dtype = _convert_column(sample).dtype
    if isinstance(dtype, pl.Datetime) and dtype.time_zone != str(getattr(column.dtype, "tz", None)):
        # The time zone that is chosen for an offset depends on every row.
        return _convert_column(column).dtype if dtype.time_zone else dtype
    return dtype


class PandasTable:
    """A pandas DataFrame with a Polars `schema`.

    A Period column becomes the time column if it is `time_name`, or else if it is the finest one
    and no datetime column varies. The cutoff is a date too, and other Period columns are labels.
    """

    def __init__(
        self, table: Any, time_name: str | None = None, cutoff_name: str | None = None
    ) -> None:
        self._columns = columns = _get_named_columns(table)
        self._converted: dict[str, pl.Series] = {}
        self._row_count = len(table)
        period_names = [name for name in columns if _is_period(columns[name])]
        if time_name is None and period_names and not _has_varying_datetime(columns.values()):
            time_name = max(period_names, key=lambda name: columns[name].nunique())
        for name in (name for name in period_names if name in (time_name, cutoff_name)):
            self._converted[name] = _convert_periods(columns[name])
        # Labels are categories, which depend on every row.
        for name, column in columns.items():
            if isinstance(column.dtype, _get_pandas().IntervalDtype) or _is_period(column):
                self._converted[name] = self._read_column(name)
        self.schema = pl.Schema(
            (name, self._converted[name].dtype if name in self._converted else _infer_dtype(column))
            for name, column in columns.items()
        )

    def resolve_labels(self, columns: Any) -> Any:
        """Return `columns`, with the column name for each label such as 0 or ("a", "b")."""
        if columns is None or isinstance(columns, str | pl.Expr):
            return columns
        if isinstance(columns, Mapping):
            return {key: self.resolve_labels(column) for key, column in columns.items()}
        is_label = isinstance(columns, Hashable) and _format_label(columns) in self._columns
        if is_label or _get_pandas().api.types.is_scalar(columns):
            return _format_label(columns)
        if isinstance(columns, list | tuple | range | _get_pandas().Index):
            # A list with one value for each row is an array, unless all of it names columns.
            is_array = len(columns) == self._row_count and all(
                map(_get_pandas().api.types.is_scalar, columns)
            )
            if not (is_array and any(_format_label(x) not in self._columns for x in columns)):
                return [self.resolve_labels(column) for column in columns]
        return columns

    def _read_column(self, name: str) -> pl.Series:
        if name in self._converted:
            return self._converted[name]
        return _convert_column(self._columns[name])

    def read_columns(self, names: Collection[str]) -> pl.DataFrame:
        """Convert only the columns in `names`."""
        return pl.DataFrame({n: self._read_column(n) for n in self._columns if n in names})

    def read_head(self, names: Collection[str], row_count: int) -> pl.DataFrame:
        """Return `read_columns` on the first rows, converting no others."""
        return pl.DataFrame(
            {
                name: self._converted[name].head(row_count)
                if name in self._converted
                else _convert_column(column.iloc[:row_count]).cast(self.schema[name], strict=False)
                for name, column in self._columns.items()
                if name in names
            }
        )

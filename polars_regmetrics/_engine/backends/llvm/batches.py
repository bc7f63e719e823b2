"""A query's rows as batches, and the signature under which its kernels are cached."""

import sys
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import polars as pl

from polars_regmetrics._core.columns import Frame, cache_by_identity, to_expr
from polars_regmetrics._core.schema import list_root_columns
from polars_regmetrics._engine.backends.query import ScanQuery, UnsupportedScanError
from polars_regmetrics._engine.backends.streaming import MAX_BATCH_BYTES, stream_batches

BATCH_ROW_COUNT = 2**19
MIN_LARGE_ROW_COUNT = 2**21
"""From this size, compiling the expression of a key saves more than it costs."""

_MAX_BUFFERED_BYTES = 2 * MAX_BATCH_BYTES
_MIN_CHUNK_ROW_COUNT = 2**14
_SAMPLE_ROW_COUNT = 4096


class _ExprSummary(NamedTuple):
    serialized: bytes
    root_names: list[str]


@cache_by_identity
def _get_summary(expr: pl.Expr) -> _ExprSummary:
    if expr.meta.has_multiple_outputs():
        raise UnsupportedScanError
    try:
        return _ExprSummary(expr.meta.serialize(), expr.meta.root_names())
    except pl.exceptions.PolarsError, ImportError:
        raise UnsupportedScanError from None  # A Python function cannot be pickled.


class QuerySignature:
    """All that the lowering of the terms of `query` depends on. The keys are not part of it."""

    def __init__(self, query: ScanQuery, frame: pl.DataFrame) -> None:
        terms = [*query.sums.values(), *query.maxima.values(), *query.derived.values()]
        summaries = list(map(_get_summary, terms))
        names = {name for summary in summaries for name in summary.root_names}
        inputs = {name: _get_summary(x) for name, x in query.inputs.items() if name in names}
        roots = dict.fromkeys(name for summary in inputs.values() for name in summary.root_names)
        self.key = (
            tuple(summary.serialized for summary in (*summaries, *inputs.values())),
            tuple(frame.get_column(name).dtype for name in roots),
            (len(query.sums), tuple(query.derived), tuple(inputs), tuple(query.constants)),
        )
        self._source: tuple[ScanQuery, pl.DataFrame] | None = (query, frame)

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, QuerySignature) and self.key == other.key

    def release_query(self) -> tuple[ScanQuery, pl.DataFrame]:
        """Return the query and its frame, and drop them so that a cache does not keep the rows."""
        source, self._source = self._source, None
        assert source is not None
        return source


def _is_hashable(dtype: pl.DataType) -> bool:
    if dtype.is_integer():
        return dtype not in (pl.Int128, pl.UInt128)
    return dtype.is_temporal() or dtype.base_type() in (
        pl.Boolean,
        pl.String,
        pl.Categorical,
        pl.Enum,
    )


def _find_source(query: ScanQuery, key: pl.Expr) -> str | pl.Expr:
    """Return the name of the frame's column that `key` is, or else `key`."""
    if key.meta.is_column() and (name := key.meta.output_name()) not in query.derived:
        source = query.inputs.get(name)
        return source.meta.output_name() if source is not None and source.meta.is_column() else key
    return key


def _check_keys(query: ScanQuery, frame: Frame) -> None:
    sources = [_find_source(query, key) for key in query.keys.values()]
    names = [source for source in sources if isinstance(source, str)]
    if isinstance(frame, pl.DataFrame) and len(names) == len(sources):
        dtypes = [frame.get_column(name).dtype for name in names]
    else:
        dtypes = query.select_rows(frame).select(**query.keys).collect_schema().dtypes()
    if not all(map(_is_hashable, dtypes)):
        raise UnsupportedScanError


def _select_columns(query: ScanQuery, frame: Frame) -> tuple[ScanQuery, pl.LazyFrame]:
    """Return the filtered columns that `query` reads, and the query on those."""
    rows = frame.lazy() if query.row_filter is None else frame.lazy().filter(query.row_filter)
    names = list_root_columns(frame.collect_schema(), query.inputs.values())
    return replace(query, row_filter=None), rows.select(map(to_expr, names))


def _select_rows(query: ScanQuery, frame: Frame) -> tuple[ScanQuery, pl.LazyFrame]:
    """Return the rows of `query` after its join, and the query that only aggregates those."""
    terms = [*query.keys.values(), *query.sums.values(), *query.maxima.values()]
    names = dict.fromkeys(name for term in terms for name in term.meta.root_names())
    columns = {
        name: to_expr(name)
        for name in names or list(query.inputs)[:1]
        if name not in query.constants
    }
    remaining = ScanQuery(
        columns, constants=query.constants, keys=query.keys, sums=query.sums, maxima=query.maxima
    )
    return remaining, query.select_rows(frame).select(columns.values())


class Batches:
    """Frames without a filter or a join, each of which `query` can read on its own.

    A DataFrame that is already such a frame is read in place. Polars streams any other.
    """

    def __init__(self, query: ScanQuery, frame: Frame) -> None:
        _check_keys(query, frame)
        self._remaining: Generator[pl.DataFrame] | None = None
        self.query, self._frames = query, list[pl.DataFrame]()
        has_join = query.parameters is not None or query.pre_join_filter is not None
        is_separable = not has_join and query.is_row_separable(frame)
        if is_separable and query.keeps_all_rows and isinstance(frame, pl.DataFrame):
            self._frames.append(frame)
        else:
            self.query, rows = (_select_columns if is_separable else _select_rows)(query, frame)
            self._remaining = stream_batches(rows, BATCH_ROW_COUNT)
        self.buffer_rows(1)
        self.key_sources = [_find_source(self.query, key) for key in query.keys.values()]
        if self._frames:
            self.signature = QuerySignature(self.query, self._frames[0])

    def buffer_rows(self, min_row_count: float) -> int:
        """Read ahead until `min_row_count` rows are in memory, and return how many are.

        A stream that fills the buffer first counts as having any number of rows.
        """
        row_count = sum(frame.height for frame in self._frames)
        while row_count < min_row_count and self._remaining is not None:
            if sum(frame.estimated_size() for frame in self._frames) >= _MAX_BUFFERED_BYTES:
                return sys.maxsize
            if (frame := next(self._remaining, None)) is None:
                self._remaining = None
            else:
                self._frames.append(frame)
                row_count += frame.height
        return row_count

    def close(self) -> None:
        """Stop the stream, if rows remain in it."""
        if self._remaining is not None:
            self._remaining.close()

    def has_many_groups(self) -> bool:
        """Return whether most of the first rows have distinct keys."""
        if not self.query.keys:
            return False
        rows = self.query.select_rows(self.first_frame.head(_SAMPLE_ROW_COUNT))
        keys = rows.select(**self.query.keys).collect(engine="in-memory")
        return 2 * keys.n_unique() > _SAMPLE_ROW_COUNT

    def concat_frames(self) -> pl.DataFrame:
        """Return all rows, once `buffer_rows` has read them."""
        assert self._remaining is None
        return self._frames[0] if len(self._frames) == 1 else pl.concat(self._frames)

    @property
    def first_frame(self) -> pl.DataFrame:
        """Rows with the schema of every batch."""
        return self._frames[0]

    @property
    def is_large(self) -> bool:
        """Whether there are at least `MIN_LARGE_ROW_COUNT` rows."""
        return self.buffer_rows(MIN_LARGE_ROW_COUNT) >= MIN_LARGE_ROW_COUNT

    @property
    def max_count(self) -> int:
        """The number of threads that the batches can keep busy."""
        if self._remaining is not None:
            return sys.maxsize
        return -(-sum(frame.height for frame in self._frames) // BATCH_ROW_COUNT)

    def list_nullable(
        self, sources: Sequence[str | pl.Expr], columns: Sequence[pl.Series]
    ) -> list[bool]:
        """Return which of a batch's `columns` to read with nulls. Few patterns mean few kernels."""
        if not any(column.has_nulls() for column in columns):
            return [False] * len(columns)
        frame = self._frames[0] if len(self._frames) == 1 and self._remaining is None else None
        return [frame is None or not isinstance(x, str) or frame[x].has_nulls() for x in sources]

    def __iter__(self) -> Iterator[pl.DataFrame]:
        for frame in chain(self._frames, self._remaining or ()):
            if frame.height <= BATCH_ROW_COUNT:
                yield from [frame] * bool(frame.height)
                continue
            # A batch within one chunk needs no copy.
            lengths = frame.to_series().chunk_lengths()
            is_fragmented = len(lengths) * _MIN_CHUNK_ROW_COUNT > frame.height
            start = 0
            for length in [frame.height] if is_fragmented else lengths:
                yield from frame.slice(start, length).iter_slices(BATCH_ROW_COUNT)
                start += length

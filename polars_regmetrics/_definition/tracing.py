"""A symbolic run of a definition, which finds the inputs that it reads and its kind."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Literal

import polars as pl

from polars_regmetrics._core.columns import Column, get_column_key, to_expr
from polars_regmetrics._core.errors import InputError, check_number
from polars_regmetrics._core.roles import round_level
from polars_regmetrics._definition.rows import MetricInputs, Rows

type Kind = Literal["sums", "extremes", "quantiles", "two passes", "ranks"]

_KINDS: tuple[Kind, ...] = ("sums", "extremes", "quantiles", "two passes", "ranks")
_INPUT = "§input"
_REDUCED = "§reduced"
_LEVEL_COUNTS = (3, 1, 2, *range(4, 24), 99, 999)


@dataclass(frozen=True, eq=False)
class MetricTrace:
    """What a definition reads and reduces."""

    kind: Kind
    reads_actual: bool
    reads_point: bool
    reads_all_levels: bool
    levels: frozenset[float]
    extra_columns: frozendict[Hashable, Column]
    """The arguments of `rows.column` and `rows.scale`."""
    raw_columns: frozenset[str]
    """The columns that the definition reads with `pl.col`, which keep their dtype."""
    reducers: tuple[str, ...]
    is_opaque: bool
    """Whether it combines rows other than through reducers, or ranks a reducer's result."""
    loss: pl.Expr | None
    """The argument of `rows.mean`, if that one mean is the whole metric."""

    def is_rate(self) -> bool:
        """Return whether the metric is the mean of a Boolean."""
        if self.loss is None or self.raw_columns:
            return False
        frame = pl.LazyFrame(schema={_INPUT: pl.Float64, _REDUCED: pl.Float64})
        return frame.select(self.loss).collect_schema().dtypes() == [pl.Boolean]


def trace_definition(definition: Callable[[Rows], pl.Expr]) -> MetricTrace:
    """Run `definition` on placeholder columns."""
    # The forecast is not known yet, and a definition may index or unpack `rows.levels`.
    for level_count in _LEVEL_COUNTS:
        tracer = MetricTracer(level_count)
        try:
            return tracer.build_trace(definition(tracer))
        except (IndexError, ValueError) as error:
            if isinstance(error, InputError) or not tracer.reads_all_levels:
                raise
    raise InputError("its definition fails on rows.levels of any length. Check its indices.")


def _has_property(term: pl.Expr, name: Literal["is_row_separable", "is_length_preserving"]) -> bool:
    predicate = getattr(term.meta, name)
    try:
        # A Python function needs the dtypes of its inputs, which are mostly Float64.
        return bool(predicate(schema=dict.fromkeys(term.meta.root_names(), pl.Float64)))
    except pl.exceptions.PolarsError:
        return bool(predicate())


class MetricTracer(Rows):
    """Reducers that record their calls and return placeholders."""

    def __init__(self, level_count: int) -> None:
        super().__init__(MetricInputs())
        self.reads_all_levels = self._reads_actual = self._reads_point = self._is_opaque = False
        self._level_count = level_count
        self._kind: Kind = "sums"
        self._levels: set[float] = set()
        self._extra_columns: dict[Hashable, Column] = {}
        self._raw_columns: set[str] = set()
        self._reductions: list[tuple[str, pl.Expr]] = []

    def build_trace(self, formula: pl.Expr) -> MetricTrace:
        """Return the trace of a definition that returned `formula`."""
        if set(formula.meta.root_names()) - {_REDUCED}:
            self._record_terms("ranks", formula)
            self._is_opaque = True
        reducers = [reducer for reducer, _ in self._reductions]
        is_mean = reducers == ["mean"] and formula.meta.eq(pl.col(_REDUCED))
        return MetricTrace(
            kind=self._kind,
            reads_actual=self._reads_actual,
            reads_point=self._reads_point,
            reads_all_levels=self.reads_all_levels,
            levels=frozenset(self._levels),
            extra_columns=frozendict(self._extra_columns),
            raw_columns=frozenset(self._raw_columns),
            reducers=tuple(reducers),
            is_opaque=self._is_opaque,
            loss=self._reductions[0][1] if is_mean else None,
        )

    @property
    def actual(self) -> pl.Expr:
        self._reads_actual = True
        return pl.col(_INPUT)

    @property
    def predicted(self) -> pl.Expr:
        self._reads_actual = True
        return self.error

    @property
    def error(self) -> pl.Expr:
        self._reads_point = True
        return pl.col(_INPUT)

    @property
    def levels(self) -> list[float]:
        self.reads_all_levels = True
        return [(index + 1) / (self._level_count + 1) for index in range(self._level_count)]

    def forecast(self, level: float) -> pl.Expr:
        if not self.reads_all_levels:
            self._levels.add(round_level(level))
        return pl.col(_INPUT)

    def column(self, column: Column) -> pl.Expr:
        to_expr(column)  # Raises for anything but a name or an expression.
        self._extra_columns[get_column_key(column)] = column
        return pl.col(_INPUT)

    def _record_terms(self, kind: Kind, *terms: pl.Expr) -> None:
        kinds = [self._kind, kind]
        for term in terms:
            roots = set(term.meta.root_names())
            self._raw_columns |= roots - {_INPUT, _REDUCED}
            if _REDUCED in roots:
                kinds.append("two passes")
            if not _has_property(term, "is_row_separable"):
                kinds.append("ranks")
                self._is_opaque = True
        self._kind = max(kinds, key=_KINDS.index)

    def _record_reduction(self, reducer: str, kind: Kind, *terms: pl.Expr) -> pl.Expr:
        if not all(_has_property(x, "is_length_preserving") for x in terms if x.meta.root_names()):
            raise InputError(
                "a reducer needs one value for each row. To exclude rows, write "
                "pl.when(condition).then(value) instead of a filter."
            )
        self._record_terms(kind, *terms)
        self._reductions.append((reducer, terms[0]))
        return pl.col(_REDUCED)

    def mean(self, x: pl.Expr) -> pl.Expr:
        return self._record_reduction("mean", "sums", x)

    def sum(self, x: pl.Expr) -> pl.Expr:
        return self._record_reduction("sum", "sums", x)

    def count(self, where: pl.Expr | None = None) -> pl.Expr:
        return self._record_reduction("count", "sums", pl.lit(True) if where is None else where)

    def moment(self, x: pl.Expr, order: int) -> pl.Expr:
        check_number("order", order, at_least=2, at_most=4, whole=True)
        return self._record_reduction("moment", "sums", x)

    def cov(self, x: pl.Expr, y: pl.Expr) -> pl.Expr:
        return self._record_reduction("cov", "sums", x, y)

    def max(self, x: pl.Expr) -> pl.Expr:
        return self._record_reduction("max", "extremes", x)

    def quantile(self, x: pl.Expr, q: float) -> pl.Expr:
        check_number("q", q, at_least=0, at_most=1)
        return self._record_reduction("quantile", "quantiles", x)

    def kth_largest(self, x: pl.Expr, k: pl.Expr) -> pl.Expr:
        return self._record_reduction("kth_largest", "two passes", x)

    def rank(self, x: pl.Expr) -> pl.Expr:
        self._record_terms("ranks", x)
        self._is_opaque |= _REDUCED in x.meta.root_names()
        return x

    def _reject_negative(self, x: pl.Expr, message: str) -> None:
        pass

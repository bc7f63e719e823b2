"""The rows that a report uses, and the count of those that it excludes for each reason."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress, pairwise
from typing import NamedTuple

import polars as pl

from polars_regmetrics._analysis.base.context import AnalysisContext
from polars_regmetrics._core.columns import Column
from polars_regmetrics._core.schema import resolve_float
from polars_regmetrics._core.validity import has_non_finite, has_nonzero_weight, is_present
from polars_regmetrics._engine.planning.plan import AggregateRequest
from polars_regmetrics._engine.planning.specs import ROW_COUNT, build_count, wrap_input

REFERENCE_REASON = "are reference rows"
ZERO_WEIGHT_REASON = "have weight 0"
NO_ACTUAL_REASON = "have no actual"
NO_WEIGHT_REASON = "have no weight"
NON_FINITE_REASON = "have a NaN or infinite actual or weight"


class SkippedRows(NamedTuple):
    """The rows with an actual for which a model has no prediction, or a non-finite one."""

    null_count: int
    non_finite_count: int


@dataclass(frozen=True)
class RowCounts:
    """How many rows a report uses. Each excluded row is counted under one reason."""

    total: int
    excluded: dict[str, int]
    skipped_by_model: dict[str, SkippedRows]

    @property
    def used(self) -> int:
        """The number of rows on which every model is scored."""
        return self.total - sum(self.excluded.values())

    def to_table(self) -> pl.DataFrame:
        """Return the counts as a table."""
        counts = {"used": self.used, **self.excluded}
        return pl.DataFrame({"rows_that": list(counts), "n": list(counts.values())})


def count_rows(context: AnalysisContext, conditions: Sequence[pl.Expr]) -> list[int]:
    """Return the number of rows, and of those on which each of `conditions` is true."""
    counts = [ROW_COUNT, *(build_count(wrap_input(condition)) for condition in conditions)]
    request = AggregateRequest((*counts, *context.builder.weight_checks))
    table = context.provider.get_aggregates(request).table
    return [int(table[count.key].item()) for count in counts]


class RowSelection:
    """Which rows of `context` have an actual, a weight and every model's finite prediction.

    Attributes:
        is_scorable: Whether a row is no reference row, and has an actual and a weight.
        is_skipped: For each model that is scored, whether it lacks a finite prediction.
        is_usable: The filter that the models need, or None. It keeps the reference rows.
    """

    def __init__(self, context: AnalysisContext, in_reference: pl.Expr | None) -> None:
        self.context, roles = context, context.roles

        def list_floats(*columns: Column | None) -> list[pl.Expr]:
            return [resolve_float(context.schema, c) for c in columns if c is not None]

        actual, (weight,) = list_floats(roles.actual), list_floats(roles.weight) or [pl.lit(1.0)]
        reasons = {
            ZERO_WEIGHT_REASON: ~has_nonzero_weight(weight),
            NO_ACTUAL_REASON: ~is_present(*actual),
            NO_WEIGHT_REASON: ~is_present(weight),
            NON_FINITE_REASON: has_non_finite(*actual, weight),
        }
        references = {} if in_reference is None else {REFERENCE_REASON: in_reference}
        self.is_scorable = ~pl.any_horizontal(*references.values(), *reasons.values())
        columns = {name: list_floats(*model.columns) for name, model in roles.models.items()}
        is_null = {
            name: ~is_present(*list_floats(*model.required_columns))
            for name, model in roles.models.items()
        }
        is_non_finite = {name: has_non_finite(*each) for name, each in columns.items()}
        conditions = [
            self.is_scorable & condition
            for name in roles.models
            for condition in (is_null[name], is_non_finite[name] & ~is_null[name])
        ]
        total, scorable_count, *counts = count_rows(context, [self.is_scorable, *conditions])
        pairs = map(SkippedRows, counts[::2], counts[1::2], strict=True)
        skipped = dict(zip(roles.models, pairs, strict=True))
        # A model without any prediction would leave no rows for the others.
        names = [name for name in skipped if sum(skipped[name]) < scorable_count] or list(skipped)
        noun = "error" if roles.actual is None else "prediction"
        reasons[f"lack a model's {noun}"] = pl.any_horizontal(is_null[name] for name in names)
        reasons[f"have a NaN or infinite {noun}"] = pl.any_horizontal(map(is_non_finite.get, names))
        excluded = {}
        if scorable_count < total or any(counts):
            ordered = list((references | reasons).values())
            prefixes = [pl.any_horizontal(ordered[: i + 1]) for i in range(len(ordered))]
            cumulative = pairwise([0, *count_rows(context, prefixes)[1:]])
            by_reason = zip(references | reasons, cumulative, strict=True)
            excluded = {reason: b - a for reason, (a, b) in by_reason if b > a}
        self.counts = RowCounts(total, excluded, skipped)
        self.is_skipped = {name: is_null[name] | is_non_finite[name] for name in names}
        self.is_usable = ~pl.any_horizontal(reasons.values()) if references or excluded else None

    @property
    def skipping_models(self) -> list[str]:
        """The scored models that skipped a scorable row."""
        return [name for name in self.is_skipped if any(self.counts.skipped_by_model[name])]

    def find_skipping_pairs(self, baseline: str) -> set[tuple[str, str]]:
        """Return the pairs with `baseline` whose first model skipped a row that the other has."""
        is_skipped = self.is_skipped
        pairs = [
            (a, b)
            for a in self.skipping_models
            for b in is_skipped
            if a != b and baseline in (a, b)
        ]
        conditions = [self.is_scorable & is_skipped[a] & ~is_skipped[b] for a, b in pairs]
        return set(compress(pairs, count_rows(self.context, conditions)[1:] if pairs else ()))

"""The complete rows, on which all models are scored, and the count of the others by reason."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import compress, pairwise
from typing import NamedTuple

import polars as pl

from polars_regmetrics._analysis.base.context import AnalysisContext
from polars_regmetrics._analysis.base.splits import is_reference, list_other_splits
from polars_regmetrics._core.columns import Column, to_expr
from polars_regmetrics._core.errors import InputError
from polars_regmetrics._core.schema import resolve_column, resolve_float
from polars_regmetrics._core.validity import has_non_finite, has_nonzero_weight, is_present
from polars_regmetrics._engine.planning.plan import AggregateRequest
from polars_regmetrics._engine.planning.specs import ROW_COUNT, build_count, wrap_input

REFERENCE_REASON = "are reference rows"
ZERO_WEIGHT_REASON = "have weight 0"
NO_ACTUAL_REASON = "have no actual"
NO_WEIGHT_REASON = "have no weight"
NON_FINITE_REASON = "have a NaN or infinite actual or weight"


class NoScorableRowError(InputError):
    """No row has an actual, a weight and every model's prediction."""


class SkippedRows(NamedTuple):
    """The rows with an actual for which a model has no prediction, or a non-finite one."""

    null_count: int
    non_finite_count: int


@dataclass(frozen=True)
class RowCounts:
    """How many rows are complete. Each excluded row is counted under one reason."""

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
    table = context.get_aggregates(request).table
    return [int(table[count.key].item()) for count in counts]


class RowSelection:
    """Which rows of `context` have an actual, a weight and every model's finite prediction.

    Attributes:
        in_reference: Whether a row has the value `reference` in `split`, if there is a split.
        is_scorable: Whether a row is no reference row, and has an actual and a weight.
        is_skipped: For each model that is scored, whether it lacks a finite prediction.
        is_complete: The filter that the models need, or None. It keeps the reference rows.
    """

    def __init__(
        self, context: AnalysisContext, split: Column | None = None, reference: object = None
    ) -> None:
        self.context, self.split, self.reference = context, split, reference
        roles, self.in_reference = context.roles, None
        checks = []
        if split is not None:
            dtype = resolve_column(context.schema, split)[1]
            self.in_reference = is_reference(to_expr(split), dtype, reference)
            checks.append(partial(list_other_splits, context, split, reference))

        def list_floats(*columns: Column | None) -> list[pl.Expr]:
            return [resolve_float(context.schema, c) for c in columns if c is not None]

        actual, (weight,) = list_floats(roles.actual), list_floats(roles.weight) or [pl.lit(1.0)]
        reasons = {
            ZERO_WEIGHT_REASON: ~has_nonzero_weight(weight),
            NO_ACTUAL_REASON: ~is_present(*actual),
            NO_WEIGHT_REASON: ~is_present(weight),
            NON_FINITE_REASON: has_non_finite(*actual, weight),
        }
        references = {} if self.in_reference is None else {REFERENCE_REASON: self.in_reference}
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
        is_predicted = ~pl.any_horizontal(*is_null.values(), *is_non_finite.values())
        masks = [self.is_scorable, self.is_scorable & is_predicted]
        masks.append(~pl.any_horizontal(reasons.values()) & is_predicted)
        (total, scorable_count, used_count, complete_count, *counts), *_ = context.run_tasks(
            partial(count_rows, context, [*masks, *conditions]), *checks
        )
        pairs = map(SkippedRows, counts[::2], counts[1::2], strict=True)
        skipped = dict(zip(roles.models, pairs, strict=True))
        # A model without any prediction would leave no rows for the others.
        names = [name for name in skipped if sum(skipped[name]) < scorable_count] or list(skipped)
        noun = "error" if roles.actual is None else "prediction"
        reasons[f"lack a model's {noun}"] = pl.any_horizontal(is_null[name] for name in names)
        reasons[f"have a NaN or infinite {noun}"] = pl.any_horizontal(map(is_non_finite.get, names))
        self.is_skipped = {name: is_null[name] | is_non_finite[name] for name in names}
        self.is_complete = ~pl.any_horizontal(reasons.values()) if complete_count < total else None
        self._reasons = references | reasons if used_count < total else {}
        self._total, self._skipped = total, skipped
        if not (used_count or self.counts.used):
            causes = "; ".join(f"{n:,} {reason}" for reason, n in self.counts.excluded.items())
            raise NoScorableRowError(f"No row can be scored: {causes or 'the data has no rows'}.")

    @cached_property
    def counts(self) -> RowCounts:
        """The number of rows by the first reason that excludes them."""
        conditions = list(self._reasons.values())
        prefixes = [pl.any_horizontal(conditions[: i + 1]) for i in range(len(conditions))]
        cumulative = pairwise([0, *count_rows(self.context, prefixes)[1:]] if prefixes else [])
        by_reason = zip(self._reasons, cumulative, strict=True)
        excluded = {reason: b - a for reason, (a, b) in by_reason if b > a}
        return RowCounts(self._total, excluded, self._skipped)

    def filter_context(self, *, has_reference: bool = False) -> AnalysisContext:
        """Return the context of the scored models on the complete rows."""
        roles = self.context.roles
        context = self.context.select_models({name: roles.models[name] for name in self.is_skipped})
        if self.is_complete is not None:
            context = context.filter_rows(self.is_complete)
        if self.in_reference is None or has_reference:
            return context
        return context.filter_rows(~self.in_reference)

    @property
    def skipping_models(self) -> list[str]:
        """The scored models that skipped a scorable row."""
        return [name for name in self.is_skipped if any(self._skipped[name])]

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

"""The segments where a model is worse on one split than on the reference, at an equal mix."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import batched, compress, product

import numpy as np
import polars as pl

from polars_regmetrics._analysis.base import splits
from polars_regmetrics._analysis.base.context import AnalysisContext
from polars_regmetrics._analysis.base.defaults import choose_dense_metric
from polars_regmetrics._analysis.base.estimation import assumptions
from polars_regmetrics._analysis.base.estimation.dependence import DependenceModel
from polars_regmetrics._analysis.base.estimation.estimate import Estimate, build_estimate
from polars_regmetrics._analysis.base.estimation.sampling import require_testable
from polars_regmetrics._analysis.scoring import split_gap
from polars_regmetrics._analysis.segments import worst_segments
from polars_regmetrics._analysis.segments.balancing import balance_splits
from polars_regmetrics._analysis.segments.contrast import SegmentContrast
from polars_regmetrics._analysis.segments.control import PREDICTED, build_control_profiles
from polars_regmetrics._analysis.segments.screening import SegmentTester
from polars_regmetrics._analysis.segments.search import (
    RESULT_SCHEMA,
    Row,
    SearchOptions,
    SearchTarget,
    SegmentSearch,
)
from polars_regmetrics._core.arrays import Array, ignore_float_errors
from polars_regmetrics._core.columns import Column, Columns, to_expr
from polars_regmetrics._core.errors import InputError
from polars_regmetrics._core.schema import resolve_column
from polars_regmetrics._definition.metric import Metric
from polars_regmetrics._engine.binning.profile import ColumnProfile
from polars_regmetrics._engine.planning.grouping import group_by_keys
from polars_regmetrics._engine.planning.influence import plan_column_mean
from polars_regmetrics._engine.planning.plan import AggregateRequest
from polars_regmetrics._engine.planning.planned_rows import PlannedMetric, PlannedRows
from polars_regmetrics._engine.planning.specs import AggregateSpec, Term, wrap_input
from polars_regmetrics._inference.contrasts import RATIO_COLUMNS
from polars_regmetrics._inference.distribution import SamplingDistribution
from polars_regmetrics._inference.time_noise import MIN_UNIT_COUNT

MAX_SPLIT_COUNT = 50
_MAX_CONCURRENT_COUNT = 3
_SCHEMA = pl.Schema(
    {name: dtype for name, dtype in RESULT_SCHEMA.items() if name not in RATIO_COLUMNS}
    | {"reweighted": pl.Boolean()}
    | dict.fromkeys(RATIO_COLUMNS, pl.Float64())
)


@dataclass(frozen=True, eq=False)
class _SplitContrast(SegmentContrast):
    """The `baseline` is the same model on the reference rows."""

    is_balanced: bool
    # Cutting off one large error of the reference already raises a relative change.
    depth_penalty = 0.67

    @cached_property
    def sides(self) -> list[Estimate]:
        """The estimate of each split alone."""
        return [build_estimate((side,), 2) for side in self.estimate.metrics]

    @cached_property
    def specs(self) -> tuple[AggregateSpec, ...]:
        return tuple(spec for side in self.sides for spec in side.specs)

    @cached_property
    def sum_keys(self) -> list[str]:
        products = (spec for side in self.sides for spec in side.delta_method.specs)
        return [spec.key for spec in dict.fromkeys([*self.formula_sums, *products])]

    @cached_property
    def weight_indices(self) -> list[int]:
        """The index of each split's total weight in `sum_keys`."""
        return [self.sum_keys.index(each.total_weight.key) for each in self.estimate.metrics]

    def get_unit_weights(self, unit_sums: Array) -> Array:
        weights = unit_sums[..., self.weight_indices]
        return np.asarray((weights / weights.sum(axis=-2, keepdims=True)).sum(axis=-1))

    def scale_excess(self, value: Array, reference: Array) -> Array:
        # In absolute terms, noise in a segment of large errors would outrank a real change.
        excess, distance = self.compute_excess(value, reference), self.metric.to_distance(value)
        if distance is None:
            return excess
        value, reference = abs(distance), abs(distance - excess)
        # A scale that saturated would rank a superset above a segment that is many times worse.
        # Only a small segment's mean pseudo-value needs a bound, since it can be near 0 by chance.
        floor = value * (1e-9 if self.model.exact is None else 0.15)
        return np.asarray(excess / (reference + value.clip(max=1.5 * reference + floor)))

    def remove_excess_loss(self, inside: Array, reference: Array) -> Array:
        weight, reference_weight = inside[self.weight_indices]
        sums = super().remove_excess_loss(inside, reference)
        sums[[self.sum_keys.index(spec.key) for spec in self.model.sums]] *= (
            weight / reference_weight
        )
        return sums


class _SplitTester(SegmentTester):
    """Takes a common row variance within each segment, since segments differ in scale."""

    contrast: _SplitContrast

    def _estimate_sides(self, sums: Array) -> list[SamplingDistribution]:
        contrast = self.contrast
        return [
            side.delta_method.estimate_distribution(
                side.metrics[0].formula, contrast.to_columns(sums), constant_error=0.0
            )
            for side in contrast.sides
        ]

    def _estimate_overall(self) -> list[SamplingDistribution]:
        return self._estimate_unpooled(self.total)

    def _is_eligible(self, sums: Array) -> Array:
        sides, keys = self.contrast.estimate.metrics, self.contrast.sum_keys
        indices = [keys.index(side.row_count.key) for side in sides]
        counts, totals = sums[:, indices], self.total[indices]
        is_eligible = (counts >= self._min_rows) & (counts < totals)
        if self.contrast.is_balanced:
            # A segment that lacks the few rows with large weights is not balanced.
            indices = self.contrast.weight_indices
            sizes = sums[:, indices] / self.total[indices] * self._effective_sizes
            is_eligible &= sizes >= self._min_rows * (totals / self._effective_sizes / 2).clip(0, 2)
        return np.asarray(is_eligible.all(axis=1))

    @cached_property
    def _effective_sizes(self) -> Array:
        return np.concatenate([side.effective_size for side in self._estimate_sides(self.total)])

    def _compute_pooled_errors(self, inside: Array, outside: Array) -> Array:
        sides = self._estimate_sides(inside)
        # A side that lacks its rare large errors understates its variance as well as its mean.
        row_variance = np.maximum(*(side.standard_error**2 * side.effective_size for side in sides))
        return np.asarray(np.sqrt(row_variance * sum(1 / side.effective_size for side in sides)))

    def _estimate_unpooled(self, sums: Array) -> list[SamplingDistribution]:
        current, reference = self._estimate_sides(sums)
        return [current.combine_independent(reference)] * len(self.contrast.tested_formulas)


def find_degraded_segments(
    context: AnalysisContext,
    split: Column,
    reference: object,
    columns: Columns,
    metric: Metric | None,
    options: SearchOptions,
) -> pl.DataFrame:
    """See `Audit.find_degraded_segments`."""
    require_testable(metric or choose_dense_metric(context.roles), "find_degraded_segments")
    name = resolve_column(context.schema, split)[0]
    ignored_names = to_expr(split).meta.root_names() or [name]
    ignored_names += context.time_names
    found, metric = worst_segments.prepare_search(context, columns, metric, options, ignored_names)
    table = search_splits(found.context, split, reference, found.profiles, [metric], options)
    return context.restrict_segments(table)


@ignore_float_errors
def search_splits(
    context: AnalysisContext,
    split: Column,
    reference: object,
    profiles: Sequence[ColumnProfile],
    metrics: Sequence[Metric],
    options: SearchOptions,
) -> pl.DataFrame:
    """Return the degraded segments of the columns in `profiles`, for each other split."""
    name, dtype = resolve_column(context.schema, split)
    values = splits.list_other_splits(context, split, reference)
    if len(values) > MAX_SPLIT_COUNT:
        raise InputError(
            f'find_degraded_segments searches up to {MAX_SPLIT_COUNT} splits, and "{name}" has '
            f"{len(values):,} besides the reference. Filter the rows, or use a coarser split."
        )
    in_reference = splits.is_reference(to_expr(split), dtype, reference)
    models = context.list_scorable_models(metrics[0])
    # Each model's own prediction gives other weights.
    batches = [[n] for n in models] if PREDICTED in options.control_names else [list(models)]
    options = replace(options, fdr=options.fdr / max(len(values), 1))
    empty = pl.DataFrame(schema={"split": values.dtype, **_SCHEMA})

    def search_batch(item: tuple[int, list[str]]) -> pl.DataFrame:
        index, names = item
        is_compared = in_reference | splits.is_value(to_expr(split), values, index)
        own = context.filter_rows(is_compared) if len(values) > 1 else context
        own = own.with_models({name: models[name] for name in names})
        table = pl.DataFrame(_search_split(own, in_reference, profiles, metrics, options), _SCHEMA)
        return table.with_columns(split=pl.lit(values.slice(index, 1)).first())[empty.columns]

    # Each search holds its own columns of codes, which bounds how many can run together.
    chunks = batched(product(range(len(values)), batches), _MAX_CONCURRENT_COUNT, strict=False)
    table = pl.concat(
        [empty, *(x for chunk in chunks for x in context.map_tasks(search_batch, chunk))]
    )
    return table.with_columns(pl.col("q_value") * len(values))


def _choose_dependence(context: AnalysisContext, in_reference: pl.Expr) -> DependenceModel:
    """Return the dependence for screening, which ignores time if a split has too few blocks."""
    dependence = assumptions.choose_dependence(context)
    if dependence.time is None:
        return dependence
    keys = group_by_keys(is_reference=in_reference, block=dependence.blocks.expr)
    sides = context.get_aggregates(AggregateRequest(grouping=keys)).table["is_reference"]
    is_short = min(sides.sum(), (~sides).sum()) < MIN_UNIT_COUNT
    return replace(dependence, time=None) if is_short else dependence


def _plan_sides(planned: PlannedMetric, in_reference: pl.Expr) -> tuple[PlannedMetric, ...]:
    """Return `planned` on the current and on the reference rows."""
    inputs, column = planned.inputs, planned.pseudo_value
    assert inputs is not None
    sides = (
        PlannedRows.plan_definition(
            planned.metric, replace(inputs, conditions=inputs.conditions | {wrap_input(is_side)})
        )
        for is_side in (~in_reference, in_reference)
    )
    return tuple(side if column is None else plan_column_mean(side, column) for side in sides)


def _search_split(
    context: AnalysisContext,
    in_reference: pl.Expr,
    profiles: Sequence[ColumnProfile],
    metrics: Sequence[Metric],
    options: SearchOptions,
) -> list[Row]:
    roles, pooled = context.roles, context.with_pooled_rows()
    choose_dependence = partial(_choose_dependence, context, in_reference)
    provider, (in_reference,) = pooled.provider.cache_expressions([in_reference])
    context, pooled = context.with_provider(provider), pooled.with_provider(provider)
    controls = [name for name in options.control_names if name not in (p.name for p in profiles)]
    pooled, others = build_control_profiles(pooled, controls, [first := next(iter(roles.models))])
    builder = pooled.builder
    weights = Term(builder.build_conditions([roles.actual, roles.weight]), builder.weight_factors)
    dependence, (pooled, balance, has_overlap) = context.run_tasks(
        choose_dependence,
        partial(balance_splits, pooled, [*profiles, *others[first]], weights, in_reference),
    )
    pooled = pooled if balance is None else pooled.multiply_weights(balance)
    if not (profiles := list(compress(profiles, has_overlap))):
        return []
    planned = {
        (name, metric.name): [pooled.plan_metric(metric, model)]
        for metric, (name, model) in product(metrics, roles.models.items())
    }
    pooled, means, _ = worst_segments.linearize_overall(
        pooled, {key: each for key, each in planned.items() if each[0].metric.kind != "sums"}
    )

    has_time = assumptions.choose_dependence(context).time is not None

    def recompute_segment(metric: Metric, row: Row) -> Row | None:
        # Only the exact test fits both splits as levels of one series over time.
        fdr = options.fdr if has_time or worst_segments.needs_exact_test(metric) else None
        models, confirmed = {row["predicted"]: roles.models[row["predicted"]]}, None
        # A mix that became easier can hide the degradation in the segment's own values.
        for each in [context] if balance is None else [context, pooled]:
            own = each.with_provider(each.provider.filter_rows(pl.sql_expr(row["where"])))
            exact = split_gap.compare_inside(own.with_models(models), ~in_reference, metric)
            row = row | {"reweighted": each is not context}
            row |= {"n": exact.get("n")} if each is context else {}
            if confirmed := worst_segments.confirm_segment(row, exact, metric, fdr):
                break
        return confirmed

    targets = {
        key: SearchTarget(
            _SplitContrast(build_estimate(_plan_sides(each, in_reference), 2), balance is not None),
            partial(recompute_segment, planned[key][0].metric),
            can_reject=True,
        )
        for key, (each,) in (planned | means).items()
    }
    search = SegmentSearch(pooled, profiles, options, targets, _SplitTester, dependence)
    return search.find_segments()

"""From a request to an immutable sequence of scans. Planning reads no data."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache

import polars as pl

from polars_regmetrics._core.schema import list_root_columns
from polars_regmetrics._engine.planning.grouping import Grouping, GroupKeys, SamplingUnitKey
from polars_regmetrics._engine.planning.row_expr import InputColumn, Node, Shift
from polars_regmetrics._engine.planning.specs import (
    ROW_COUNT,
    AggregateSpec,
    DerivedValue,
    Maximum,
    Moment,
    OrderStatistic,
    RowCheck,
    Sum,
    WholeGroupAggregate,
)


@dataclass(frozen=True, eq=False)
class AggregateRequest:
    """The `specs` to compute for each group. Sums are also split by `unit_keys`."""

    specs: tuple[AggregateSpec, ...] = ()
    grouping: Grouping = GroupKeys()  # noqa: RUF009
    unit_keys: tuple[SamplingUnitKey, ...] = ()
    needs_shared_shifts: bool = False
    """Whether the caller adds sums across groups, which rules out a shift per group."""


@dataclass(frozen=True, eq=False)
class Scan[T: AggregateSpec]:
    """One pass over the rows, which computes `specs`."""

    specs: tuple[T, ...]

    @cached_property
    def leaves(self) -> tuple[Node, ...]:
        """The input columns, shifts and earlier aggregates that the scan reads."""
        return tuple(dict.fromkeys(leaf for spec in self.specs for leaf in spec.leaves))

    @cached_property
    def inputs(self) -> tuple[InputColumn, ...]:
        """The input columns that the scan reads."""
        return tuple(leaf for leaf in self.leaves if isinstance(leaf, InputColumn))

    @cached_property
    def shifts(self) -> tuple[Shift, ...]:
        """The shifts that the scan reads."""
        return tuple(leaf for leaf in self.leaves if isinstance(leaf, Shift))


@dataclass(frozen=True, eq=False)
class MergeableScan(Scan[Sum | Maximum]):
    """Sums and maxima. `moments` and `checks` are validated on its result."""

    moments: tuple[Moment, ...] = ()
    checks: tuple[RowCheck, ...] = ()


@dataclass(frozen=True, eq=False)
class OrderScan(Scan[OrderStatistic]):
    """Order statistics of one value under the same weights."""


@dataclass(frozen=True, eq=False)
class WholeGroupScan(Scan[WholeGroupAggregate]):
    """Aggregates that need each group's rows in memory."""


type Step = MergeableScan | OrderScan | WholeGroupScan | DerivedValue


@dataclass(frozen=True, eq=False)
class Plan:
    """The steps that answer `request`, in execution order."""

    request: AggregateRequest
    schema: pl.Schema
    steps: tuple[Step, ...]

    @property
    def scans(self) -> list[MergeableScan | OrderScan | WholeGroupScan]:
        """The steps that read rows."""
        return [step for step in self.steps if not isinstance(step, DerivedValue)]

    @cached_property
    def input_expressions(self) -> list[pl.Expr]:
        """The plan's expressions on the user's columns."""
        inputs = dict.fromkeys(column for scan in self.scans for column in scan.inputs)
        keys = [*self.request.grouping.input_expressions, *(k.expr for k in self.request.unit_keys)]
        return [*(column.expr for column in inputs), *keys]

    @cached_property
    def input_columns(self) -> list[str]:
        """The columns of `schema` that the plan reads."""
        return list_root_columns(self.schema, self.input_expressions)


def build_plan(
    request: AggregateRequest, schema: pl.Schema, computed_keys: Collection[str] = ()
) -> Plan:
    """Return the plan for `request`, given the aggregates in `computed_keys`."""
    specs, computed = tuple(dict.fromkeys(request.specs)), frozenset(computed_keys)
    if request.unit_keys:
        # A sum that is known per group is not yet known per unit.
        computed -= {ROW_COUNT.key, *(spec.key for spec in specs if isinstance(spec, Sum))}
    is_cacheable = all(spec.is_cacheable for spec in specs)
    schedule = _plan_steps if is_cacheable else _plan_steps.__wrapped__
    return Plan(request, schema, schedule(specs, computed))


def _collect_specs(specs: Iterable[Node], visited: set[str]) -> Iterator[AggregateSpec]:
    """Yield `specs` and the aggregates that they depend on, dependencies first."""
    for spec in specs:
        if isinstance(spec, AggregateSpec) and spec.key not in visited:
            visited.add(spec.key)
            yield from _collect_specs(spec.leaves, visited)
            yield spec


@lru_cache(maxsize=128)
def _plan_steps(specs: tuple[AggregateSpec, ...], computed: frozenset[str]) -> tuple[Step, ...]:
    pending = {spec.key: spec for spec in _collect_specs([ROW_COUNT, *specs], set(computed))}

    def remove_ready[T: AggregateSpec](*types: type[T]) -> tuple[T, ...]:
        ready = tuple(
            spec
            for spec in pending.values()
            if isinstance(spec, types) and not any(leaf.key in pending for leaf in spec.leaves)
        )
        for spec in ready:
            del pending[spec.key]
        return ready

    steps: list[Step] = []
    while pending:
        pending_count = len(pending)
        mergeable_types: list[type[Sum | Maximum]] = [Sum, Maximum]
        if mergeable := remove_ready(*mergeable_types):
            steps.append(MergeableScan(mergeable, remove_ready(Moment), remove_ready(RowCheck)))
        steps += remove_ready(DerivedValue)
        # A quantile disables the streaming engine for a whole group_by, so it is a separate scan.
        by_sample: dict[object, list[OrderStatistic]] = {}
        for statistic in remove_ready(OrderStatistic):
            by_sample.setdefault((statistic.value, statistic.weights), []).append(statistic)
        steps += (OrderScan(tuple(statistics)) for statistics in by_sample.values())
        while derived := remove_ready(DerivedValue):
            steps += derived
        if whole_group := remove_ready(WholeGroupAggregate):
            steps.append(WholeGroupScan(whole_group))
        assert len(pending) < pending_count, f"The parameters {list(pending)} were not supplied."
    return tuple(steps)

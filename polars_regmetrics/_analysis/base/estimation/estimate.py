"""Planned metrics on the same rows, with the sums that their variance needs."""

from dataclasses import dataclass
from functools import cached_property, lru_cache

from polars_regmetrics._analysis.base.estimation.delta_method import DeltaMethod
from polars_regmetrics._engine.planning.planned_rows import PlannedMetric
from polars_regmetrics._engine.planning.specs import AggregateSpec, Sum


@dataclass(frozen=True, eq=False)
class Estimate:
    """Any formula over the `metrics` has a sampling distribution, given the `specs`."""

    metrics: tuple[PlannedMetric, ...]
    product_order: int

    @property
    def row_count(self) -> Sum:
        """The number of rows that the metrics use."""
        return self.metrics[0].row_count

    @property
    def total_weight(self) -> Sum:
        """The weight of the rows that the metrics use."""
        return self.metrics[0].total_weight

    @cached_property
    def sums(self) -> tuple[Sum, ...]:
        """The sums that vary from sample to sample."""
        return tuple(dict.fromkeys(spec for planned in self.metrics for spec in planned.sums))

    @cached_property
    def loss_sums(self) -> tuple[Sum, ...]:
        """For each positive loss, the sum of its rows' losses."""
        return tuple(each.loss_sum for each in self.metrics if each.metric.is_positive_loss)

    @cached_property
    def delta_method(self) -> DeltaMethod:
        """The variance estimator for independent rows."""
        return DeltaMethod(self.sums, self.row_count, self.total_weight, self.product_order)

    @cached_property
    def specs(self) -> tuple[AggregateSpec, ...]:
        """The metrics' aggregates, and the products of their sums."""
        own = (spec for planned in self.metrics for spec in planned.specs)
        return tuple(dict.fromkeys([*own, *self.delta_method.specs]))


_get_cached_estimate = lru_cache(maxsize=256)(Estimate)


def build_estimate(metrics: tuple[PlannedMetric, ...], product_order: int) -> Estimate:
    """Return the estimate of `metrics`, with products of their sums up to `product_order`."""
    is_cacheable = all(spec.is_cacheable for planned in metrics for spec in planned.specs)
    return (_get_cached_estimate if is_cacheable else Estimate)(metrics, product_order)

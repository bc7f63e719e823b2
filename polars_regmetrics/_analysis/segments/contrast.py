"""A metric in a segment against the other rows, or against a baseline on the same rows."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np
import polars as pl

from polars_regmetrics._analysis.base.estimation.estimate import Estimate
from polars_regmetrics._core.arrays import Array
from polars_regmetrics._definition.metric import Metric
from polars_regmetrics._engine.planning.planned_rows import PlannedMetric
from polars_regmetrics._engine.planning.specs import AggregateSpec, Sum
from polars_regmetrics._inference.formula import Sums, evaluate_formula
from polars_regmetrics._inference.testing import list_contrasts


@dataclass(frozen=True, eq=False)
class SegmentContrast:
    """Formulas over arrays of sums, whose last axis follows `sum_keys` or a prefix of them.

    The `estimate` has the model's planned metric, and then the baseline's if there is one.
    """

    estimate: Estimate
    depth_penalty: ClassVar[float] = 0.8  # Each further column must explain a quarter more.

    @property
    def model(self) -> PlannedMetric:
        """The model's planned metric."""
        return self.estimate.metrics[0]

    @property
    def baseline(self) -> PlannedMetric | None:
        """The baseline's planned metric."""
        return self.estimate.metrics[1] if len(self.estimate.metrics) > 1 else None

    @property
    def metric(self) -> Metric:
        """The metric."""
        return self.model.metric

    @cached_property
    def specs(self) -> tuple[AggregateSpec, ...]:
        """The aggregates to compute in each cell."""
        return self.estimate.specs

    @cached_property
    def formula_sums(self) -> tuple[Sum, ...]:
        """The row count, the weight and the other sums that the formulas read."""
        estimate = self.estimate
        roots = {key for planned in estimate.metrics for key in planned.formula.meta.root_names()}
        sums = (spec for spec in estimate.specs if isinstance(spec, Sum) and spec.key in roots)
        sizes = (spec for each in estimate.metrics for spec in (each.row_count, each.total_weight))
        return tuple(dict.fromkeys([*sizes, *sums]))

    @cached_property
    def sum_keys(self) -> list[str]:
        """The keys of `formula_sums`, followed by those that only the variance needs."""
        products = (spec for spec in self.estimate.delta_method.specs if spec in self.specs)
        specs = dict.fromkeys([*self.formula_sums, *products])
        return [spec.key for spec in specs]

    @cached_property
    def tested_formulas(self) -> list[pl.Expr]:
        """The formulas whose variance within a segment the tests need."""
        if self.baseline is None:
            return [self.model.formula]
        return list_contrasts(self.metric, self.model.formula, self.baseline.formula)

    def to_columns(self, sums: Array) -> Sums:
        """Return the columns of `sums` by key."""
        return dict(zip(self.sum_keys, np.atleast_2d(sums).T, strict=False))

    def get_row_count(self, sums: Array) -> Array:
        """Return the number of rows."""
        return sums[..., 0]

    def get_weight(self, sums: Array) -> Array:
        """Return the total weight."""
        return sums[..., self.sum_keys.index(self.model.total_weight.key)]

    def get_unit_weights(self, unit_sums: Array) -> Array:
        """Return the weight that each sampling unit, on the last axis but one, has in a test."""
        return self.get_weight(unit_sums)

    def compute_value(self, sums: Array) -> Array:
        """Return the model's metric."""
        return evaluate_formula(self.model.formula, self.to_columns(sums))

    def compute_with_reference(self, inside: Array, outside: Array) -> tuple[Array, Array]:
        """Return the metric in each segment, and its reference value."""
        if self.baseline is None:
            return self.compute_value(inside), self.compute_value(outside)
        reference = evaluate_formula(self.baseline.formula, self.to_columns(inside))
        return self.compute_value(inside), reference

    def compute_excess(self, value: Array, reference: Array) -> Array:
        """Return how much worse `value` is than `reference`."""
        return np.asarray(self.metric.to_loss(value) - self.metric.to_loss(reference))

    def scale_excess(self, value: Array, reference: Array) -> Array:
        """Return the excess over a baseline on the scale by which segments are ranked."""
        return self.compute_excess(value, reference)

    def remove_excess_loss(self, inside: Array, reference: Array) -> Array:
        """Return a segment's sums, with the loss of the baseline or of the `reference` rows."""
        if self.baseline is None:
            sums = reference * (self.get_weight(inside) / self.get_weight(reference))
            sums[0] = self.get_row_count(inside)
            return np.asarray(sums)
        sums, keys = inside.copy(), self.sum_keys
        for model_sum, baseline_sum in zip(self.model.sums, self.baseline.sums, strict=False):
            sums[keys.index(model_sum.key)] = inside[keys.index(baseline_sum.key)]
        return sums

"""What an incident can be in: one metric of one model, as a series of means over slots."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from polars_regmetrics._analysis.base.context import AnalysisContext
from polars_regmetrics._analysis.base.estimation.estimate import Estimate, build_estimate
from polars_regmetrics._analysis.scoring.evaluate import RowCountSpecs
from polars_regmetrics._core.arrays import Array, ignore_float_errors
from polars_regmetrics._definition.metric import Metric
from polars_regmetrics._engine.planning.planned_rows import PlannedMetric
from polars_regmetrics._engine.planning.specs import AggregateSpec, Sum
from polars_regmetrics._inference.formula import Sums, compute_gradient, evaluate_formula
from polars_regmetrics._inference.rises import CLEAR_STATISTIC, Link, SlotSeries

UNPREDICTED = "n_unpredicted"

_NEGLIGIBLE_SHARE = 1e-4
_USUAL_MIN_ROWS = 30


@dataclass(frozen=True, eq=False)
class Signal:
    """A linear combination of sums, over `denominator`, that rises where the model is worse."""

    model: str
    name: str
    coefficients: Mapping[Sum, float]
    denominator: Sum
    row_count: Sum
    link: Link
    row_variance: float
    planned: PlannedMetric | None = None
    """None for the unpredicted rows."""
    error_size: PlannedMetric | None = None
    """For a signed metric in the target's unit, the MAE."""
    expected: Sum | None = None
    """What the mix of rows alone predicts for the combination, if some columns matter."""

    @property
    def metric(self) -> Metric | None:
        """The metric, or None for the unpredicted rows."""
        return self.planned.metric if self.planned else None

    @property
    def is_two_sided(self) -> bool:
        """Whether the metric has a target, from which it can move in either direction."""
        return self.metric is not None and self.metric.target is not None

    @cached_property
    def estimate(self) -> Estimate | None:
        """The estimate for independent rows."""
        return build_estimate((self.planned,), 2) if self.planned else None

    @cached_property
    def specs(self) -> tuple[AggregateSpec, ...]:
        """The aggregates that the series and the values need."""
        specs: list[AggregateSpec] = [self.row_count, self.denominator, *self.coefficients]
        specs += (s for each in (self.planned, self.error_size) if each for s in each.specs)
        return tuple(dict.fromkeys([*specs, *filter(None, [self.expected])]))

    def combine_sums(self, sums: Sums) -> Array:
        """Return the linear combination."""
        terms = [sums[s.key] if c == 1 else c * sums[s.key] for s, c in self.coefficients.items()]
        return np.asarray(sum(terms[1:], terms[0]))

    @ignore_float_errors
    def build_series(self, sums: Sums, totals: Sums | None) -> SlotSeries:
        """Return the series of `sums`, which are by slot and segment.

        With the `totals` of all rows, each is relative to the other rows of its slot, so that
        what all rows share cancels.
        """
        baseline = self.denominator if self.link != "log" else self.expected or self.denominator

        def compute_parts(part: Sums) -> tuple[Array, Array, Array]:
            total = self.combine_sums(part)
            if self.link == "identity" and self.expected is not None:
                total = total - part[self.expected.key]
            return total, part[baseline.key], part[self.row_count.key]

        total, weight, sizes = compute_parts(sums)
        values = total / weight
        if totals is not None and self.link != "arcsine":
            all_total, all_weight, all_sizes = compute_parts(totals)
            others = (all_total - total) / (all_weight - weight)
            values = values / others if self.link == "log" else values - others
            sizes = sizes * (1 - sizes / all_sizes)
        is_known, scales = np.isfinite(values) & (sizes > 0), None
        if (mae := self.error_size) is not None:
            scales = np.where(is_known, sums[mae.loss_sum.key] / sums[mae.total_weight.key], 0)
        values, sizes = np.where(is_known, values, 0), np.where(is_known, sizes, 0)
        return SlotSeries(values, sizes, self.link, self.row_variance, self.is_two_sided, scales)

    def compute_value(self, sums: Sums) -> Array:
        """Return the metric, or the number of unpredicted rows."""
        if self.planned is None:
            return self.combine_sums(sums)
        return evaluate_formula(self.planned.formula, sums)

    @ignore_float_errors
    def compute_loss(self, sums: Sums) -> Array:
        """Return the metric so that higher is worse, or the share of unpredicted rows."""
        value = self.compute_value(sums)
        return np.asarray(
            self.metric.to_loss(value) if self.metric else value / sums[self.row_count.key]
        )

    @ignore_float_errors
    def is_material(self, inside: Sums, reference: Sums, min_ratio: float) -> Array:
        """Return whether the errors `inside` are above those of `reference` by `min_ratio`."""
        loss, reference_loss = map(self.compute_loss, (inside, reference))
        metric, excess = self.metric, loss - reference_loss
        if metric is None:
            return np.asarray(excess >= (min_ratio - 1) * (1 - reference_loss).clip(max=1))
        value, reference_value = map(self.compute_value, (inside, reference))
        if self.error_size is not None:
            scale, excess = (
                evaluate_formula(self.error_size.formula, reference),
                np.sign(excess) * abs(value - reference_value),
            )
        elif (distance := metric.to_distance(reference_value)) is not None:
            scale = distance
        else:
            scale = np.asarray(
                np.sqrt(self.row_variance) if self.is_two_sided else abs(reference_loss)
            )
        return np.asarray((excess > 0) & (excess >= (min_ratio - 1) * scale))

    @ignore_float_errors
    def is_shared(self, inside: Sums, reference: Sums) -> bool:
        """Return whether the excess is that of many rows. One row's has a t statistic of 1."""
        if self.estimate is None or self.planned is None:
            return True
        method, formula = self.estimate.delta_method, self.planned.formula
        error = method.estimate_distribution(formula, inside, constant_error=0.0).standard_error
        shift = abs(self.compute_value(inside) - self.compute_value(reference))
        # k equal rows give √k, so fewer rows than the default minimum need as large a share.
        share = np.clip(inside[self.row_count.key].item() / _USUAL_MIN_ROWS, 1 / 4, 1)
        return not (shift < CLEAR_STATISTIC * share**0.5 * error).item()


def plan_unpredicted(model: str, counts: RowCountSpecs) -> Signal:
    """Return the share of the rows with an actual that `model` did not predict."""
    coefficients = {counts.with_actual: 1.0, counts.predicted: -1.0}
    # The arcsine of a share's root has a variance of 1/4 for each row, whatever the share.
    return Signal(
        model, UNPREDICTED, coefficients, counts.with_actual, counts.with_actual, "arcsine", 0.25
    )


def plan_error_size(
    context: AnalysisContext, model: str, metric: Metric, mae: Metric
) -> PlannedMetric | None:
    """Return the MAE of `model`, if that is the scale of `metric`."""
    source = context.roles.models[model]
    is_signed = metric.target is not None and metric.definition.unit == "target"
    is_available = mae.can_score(source) and context.roles.has_metric(mae)
    return context.plan_metric(mae, source) if is_signed and is_available else None


@ignore_float_errors
def plan_signal(
    model: str, planned: PlannedMetric, error_size: PlannedMetric | None, by_slot: Sums
) -> Signal:
    """Return the signal of `planned`, given the sums of all rows `by_slot`."""
    metric, weight, formula = planned.metric, planned.total_weight, planned.formula
    totals = {key: values.sum(keepdims=True) for key, values in by_slot.items()}
    others: Sequence[Sum] = [spec for spec in planned.sums if spec != planned.loss_sum]
    loss = planned.loss_sum.key
    link: Link
    if metric.is_positive_loss and len(others) < 2 and (by_slot[loss] >= 0).all():
        coefficients, link = {planned.loss_sum: 1.0}, "log"
        denominator = others[0] if others else weight
        formula = (planned.loss_sum.column / denominator.column).log()
    else:
        gradient = compute_gradient(
            formula, totals, {s.key: abs(totals[s.key]) + 1 for s in planned.sums}
        )
        sign = -1 if metric.definition.best == "high" else 1
        coefficients = {
            s: sign * (gradient[s.key] * totals[weight.key]).item() for s in planned.sums
        }
        denominator, link = weight, "identity"
    # The median over slots is not inflated by an incident.
    errors = build_estimate((planned,), 2).delta_method.estimate_distribution(formula, by_slot)
    variances = errors.standard_error**2 * by_slot[planned.row_count.key]
    if error_size is not None:
        variances = variances / evaluate_formula(error_size.formula, by_slot) ** 2
    known = variances[np.isfinite(variances)]
    # Without variation in a slot, the variation between slots is all that tests use.
    fallback = (
        1.0 if link == "log" or error_size else float(np.nanvar(evaluate_formula(formula, by_slot)))
    )
    variance = float(np.median(known)) if len(known) else _NEGLIGIBLE_SHARE * fallback
    return Signal(
        model,
        metric.name,
        coefficients,
        denominator,
        planned.row_count,
        link,
        variance,
        planned,
        error_size,
    )

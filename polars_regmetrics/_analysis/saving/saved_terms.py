"""Which inputs, terms and products a state must hold to answer for some metrics."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import Any

from polars_regmetrics._analysis.base.context import AnalysisContext
from polars_regmetrics._analysis.base.estimation.autocorrelation import build_borrowing_estimate
from polars_regmetrics._analysis.base.estimation.estimate import build_estimate
from polars_regmetrics._analysis.base.estimation.sparsity import plan_totals
from polars_regmetrics._analysis.scoring.compare import list_pair
from polars_regmetrics._core.columns import Column
from polars_regmetrics._core.errors import InputError
from polars_regmetrics._core.roles import (
    SAMPLE_SCORE_PREFIX,
    Model,
    PointPrediction,
    QuantileForecast,
)
from polars_regmetrics._definition.metric import Metric
from polars_regmetrics._engine.planning.planned_rows import PlannedMetric
from polars_regmetrics._engine.planning.row_expr import RowExpr
from polars_regmetrics._engine.planning.specs import ROW_COUNT, AggregateSpec, Maximum, Sum
from polars_regmetrics._engine.state.cells import Product, to_product

type Reference = tuple[str | int | None, ...]
"""A metric's output name, a model, another model that limits its levels, and the index of a term.

Without a metric: an input's label, and 0 for its value or 1 for its absolute value.
"""


def list_model_inputs(name: str, model: Model) -> dict[str, Column]:
    """Return the columns of the model `name`, by their labels in a state."""
    if isinstance(model, PointPrediction):
        return {f"model {name}": model.point_column}
    parts: Mapping[Any, Column | None] = (
        {**model.columns_by_level, "point": model.point, "presence": model.presence}
        if isinstance(model, QuantileForecast)
        else model.statistics
    )
    return {f"model/{part} {name}": c for part, c in parts.items() if c is not None}


@dataclass(frozen=True, eq=False)
class SavedTerms:
    """The same for the rows that are saved and for the cells that are loaded, but for node keys."""

    context: AnalysisContext
    metrics: Mapping[str, Metric]

    @cached_property
    def inputs(self) -> dict[str, Column]:
        """The columns whose status decides which rows a metric uses, by label."""
        roles, builder = self.context.roles, self.context.builder
        shared = {"actual": roles.actual, "weight": roles.weight}
        inputs = {label: column for label, column in shared.items() if column is not None}
        for name, model in roles.models.items():
            inputs |= list_model_inputs(name, model)
        for metric in self.metrics.values():
            model = next(iter(self.context.list_scorable_models(metric).values()))
            for key, column in builder.resolve_extra_columns(metric, model).items():
                if not isinstance(key, str):
                    raise InputError(
                        f"{metric.name} reads an expression, which a state cannot store. Add it to "
                        "the data as a column, and name that."
                    )
                if not key.startswith(SAMPLE_SCORE_PREFIX):
                    inputs[f"column {key}"] = column
        return inputs

    def _iterate_plans(self) -> Iterator[dict[Reference, PlannedMetric]]:
        """Yield the plans that are estimated together: each model's, and each pair's."""
        context, plan = self.context, self.context.builder.plan_metric
        for label, metric in self.metrics.items():
            models = context.list_scorable_models(metric)
            own = {name: plan(metric, model) for name, model in models.items()}
            for name, planned in own.items():
                yield {(label, name, None): planned}
            for a, b in combinations(models, 2) if metric.is_linearizable else ():
                try:
                    reduced = list_pair(context, metric, a, b)
                except InputError:
                    continue  # They cannot be compared.
                if reduced == [models[a], models[b]]:
                    yield {(label, a, None): own[a], (label, b, None): own[b]}
                    continue
                pair: dict[Reference, PlannedMetric] = {
                    (label, a, b): plan(metric, reduced[0]),
                    (label, b, a): plan(metric, reduced[1]),
                }
                yield pair
                yield from ({reference: planned} for reference, planned in pair.items())

    @cached_property
    def _plans(self) -> list[dict[Reference, PlannedMetric]]:
        return list(self._iterate_plans())

    @cached_property
    def _totals(self) -> dict[Reference, Sum]:
        """The sums that tell whether a group lacks a nonzero actual by chance."""
        roles, builder = self.context.roles, self.context.builder
        points = {planned.point for plans in self._plans for planned in plans.values()}
        return {
            (None, label, None, index): total
            for label, column in (self.inputs if roles.actual is not None else {}).items()
            if label == "actual"
            or (label.startswith("model") and builder.get_input(column) in points)
            for index, total in enumerate(plan_totals(builder.get_input(column), ROW_COUNT))
        }

    @cached_property
    def terms(self) -> dict[Reference, RowExpr]:
        """The per-row terms, under each of their references."""
        by_plan = {
            (*reference, index): term
            for plans in self._plans
            for reference, planned in plans.items()
            for index, term in enumerate(planned.terms)
        }
        return by_plan | {key: total.term.factors[0] for key, total in self._totals.items()}

    @cached_property
    def specs(self) -> list[AggregateSpec]:
        """The aggregates of every value, interval and paired test."""
        estimates = (
            build_borrowing_estimate(build_estimate(tuple(plans.values()), 0))
            for plans in self._plans
        )
        specs = (spec for estimate in estimates for spec in estimate.specs)
        return list(dict.fromkeys([*specs, *self._totals.values()]))

    @cached_property
    def products(self) -> list[Product]:
        """The products behind `specs`, with those that a change of shifts needs."""
        keys = {term.key for term in self.terms.values()}
        own = (to_product(spec, keys) for spec in self.specs if isinstance(spec, Sum | Maximum))
        expanded = (each for product in own for each, _ in product.iterate_expansion())
        return list(dict.fromkeys(product for product in expanded if product.factors))

    @cached_property
    def indices(self) -> dict[str, int]:
        """The number of each term in the `products`, by its key."""
        keys = dict.fromkeys(factor.key for product in self.products for factor in product.factors)
        return {key: index for index, key in enumerate(keys)}

    @cached_property
    def centered_keys(self) -> list[str]:
        """The keys of the terms that have a shift."""
        factors = (factor for product in self.products for factor in product.factors)
        return list(dict.fromkeys(factor.key for factor in factors if factor.is_centered))

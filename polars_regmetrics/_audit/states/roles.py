"""The roles of saved states, on placeholder columns."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import polars as pl

from polars_regmetrics._analysis.saving.saved_terms import list_model_inputs
from polars_regmetrics._core.errors import InputError
from polars_regmetrics._core.roles import (
    SAMPLE_SCORE_PREFIX,
    Backtest,
    Model,
    PointPrediction,
    QuantileForecast,
    Roles,
    SampleForecast,
    SavedContents,
)
from polars_regmetrics._core.samples import STATISTICS
from polars_regmetrics._definition.metric import REGISTRY, Metric
from polars_regmetrics._engine.state.manifest import Manifest, list_shared_metrics


def _build_metric(description: Mapping[str, Any]) -> Metric:
    if (definition := REGISTRY.get(description["definition"])) is None:
        raise InputError(
            f'The states have the metric "{description["definition"]}", which is not defined. '
            "Import the module that defines it with @prm.metric before loading them."
        )
    return Metric(definition, description["parameters"], description["name"])


def _build_model(name: str, manifests: Sequence[Manifest]) -> Model:
    """Return the model whose columns are "§" and its labels in `list_model_inputs`."""
    kinds = [each.models[name] for each in manifests if name in each.models]
    if kinds[0] == "point":
        return PointPrediction(f"§model {name}")
    if kinds[0] == "samples":
        statistics = frozendict({part: f"§model/{part} {name}" for part in STATISTICS})
        return SampleForecast((statistics["median"],), statistics)
    level_sets = [set(kind) for kind in kinds if isinstance(kind, list)]
    levels = set.union(*level_sets)
    optional = (levels - set.intersection(*level_sets)).union(
        *(each.optional_levels.get(name, ()) for each in manifests)
    )
    has_point = any(name in each.separate_points for each in manifests)
    return QuantileForecast(
        frozendict({q: f"§model/{q} {name}" for q in sorted(levels)}),
        point=f"§model/point {name}" if has_point else None,
        presence=f"§model/presence {name}" if optional else None,
        optional_levels=frozenset(optional),
    )


def build_roles(manifests: Sequence[Manifest], keys: pl.DataFrame) -> Roles:
    """Return the roles of the models of all `manifests`, whose cells have `keys`."""
    first, dates = manifests[0], manifests[0].forecast_date
    metrics = {label: _build_metric(each) for label, each in list_shared_metrics(manifests).items()}
    names = dict.fromkeys(name for each in manifests for name in each.models)
    models = {name: _build_model(name, manifests) for name in names}
    roles = Roles(
        # The prefixes keep the names for display, and apart from every other column.
        actual=None if first.actual is None else f"§§{first.actual}",
        models=models,
        weight=None if first.weight is None else f"§§§{first.weight}",
        cluster=first.cluster,
        fold=tuple(first.fold),
        time=first.time if first.is_time_named else None,
        is_independent=first.is_independent,
        detects_series=first.detects_series,
        backtest=Backtest(
            series=tuple(first.series),
            cutoff=first.cutoff,
            averages_series=first.average == "series",
            forecast_date=dates,
            forecast_date_count=0 if dates is None else keys[dates].drop_nulls().n_unique(),
            season=first.season,
        ),
    )
    extras = (
        str(key)
        for metric in metrics.values()
        for key in metric.trace.extra_columns
        if not str(key).startswith(SAMPLE_SCORE_PREFIX) and key not in keys.columns
    )
    inputs = [
        *(name for name in (roles.actual, roles.weight) if name),
        *(c for name, model in models.items() for c in list_model_inputs(name, model).values()),
        *extras,
    ]
    saved = SavedContents(
        metrics,
        tuple(name for name in first.default_metrics if name in metrics),
        tuple(keys.columns),
        tuple(map(str, dict.fromkeys(inputs))),
        first.every,
        repeat_count=max(each.repeat_count for each in manifests),
    )
    return replace(roles, saved=saved)

"""Resolution of metric names, such as "pinball:0.9", to `Metric` objects."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import lru_cache

from polars_regmetrics._core.errors import InputError, build_name_error
from polars_regmetrics._definition.metric import REGISTRY, Metric, MetricDefinition

type MetricLike = str | Metric | MetricDefinition[...]
type Metrics = MetricLike | Iterable[MetricLike] | Mapping[str, MetricLike]

_COLUMN_PARAMETERS = ("scale", "baseline")
_SCIKIT_LEARN_NAMES = frozendict(
    mean_absolute_error="mae",
    mean_squared_error="mse",
    root_mean_squared_error="rmse",
    mean_absolute_percentage_error="mape",
    median_absolute_error="median_ae",
    max_error="max_ae",
    mean_squared_log_error="msle",
    root_mean_squared_log_error="rmsle",
    mean_pinball_loss="pinball",
    mean_tweedie_deviance="tweedie_deviance",
    mean_poisson_deviance="poisson_deviance",
    mean_gamma_deviance="gamma_deviance",
    r2_score="r2",
    explained_variance_score="explained_variance",
    d2_pinball_score="d2_pinball",
    d2_absolute_error_score="d2_absolute_error",
    d2_tweedie_score="d2_tweedie",
)


def find_definition(text: str) -> MetricDefinition[...] | None:
    """Return the definition that `text`, such as "pinball:0.9" or "r2_score", refers to."""
    name = text.partition(":")[0].strip()
    return REGISTRY.get(name) or REGISTRY.get(_SCIKIT_LEARN_NAMES.get(name, name))


def resolve_metric(metric: MetricLike) -> Metric:
    """Return the `Metric` for a name such as "mae", "asymmetric_mae:2,1" or "huber:delta=2"."""
    if isinstance(metric, Metric):
        return metric
    if isinstance(metric, MetricDefinition):
        return metric()
    if not isinstance(metric, str):
        raise InputError(f"Expected a metric or its name, not {metric!r}. See @prm.metric.")
    if (definition := find_definition(metric)) is None:
        name = metric.partition(":")[0].strip()
        raise build_name_error("metric", name, [*REGISTRY, *_SCIKIT_LEARN_NAMES])
    return _parse_metric(definition, metric)


@lru_cache(maxsize=512)
def _parse_metric(definition: MetricDefinition[...], text: str) -> Metric:
    names = list(definition.__signature__.parameters)
    suffix = text.partition(":")[2]
    if suffix and not names:
        raise InputError(f'Metric {definition.name} has no parameters. Write "{definition.name}".')
    # The last parameter takes the remainder, so that a column's name may contain a comma.
    parts = re.split("[,:]", suffix, maxsplit=len(names) - 1) if len(names) > 1 else [suffix]
    arguments: dict[str, object] = {}
    for positional_name, part in zip(names, parts if suffix else [], strict=False):
        keyword, separator, value = part.partition("=")
        is_keyword = separator and keyword.strip() in names
        name, value = (keyword.strip(), value) if is_keyword else (positional_name, part)
        arguments[name] = value.strip()
        if name not in _COLUMN_PARAMETERS:
            with suppress(ValueError):
                arguments[name] = float(value)
                arguments[name] = int(value)
    return Metric(definition, definition(**arguments).parameters, text)


def resolve_metrics(metrics: Metrics) -> dict[str, Metric]:
    """Return `metrics` by output name."""
    if isinstance(metrics, Mapping):
        return {name: resolve_metric(metric) for name, metric in metrics.items()}
    if isinstance(metrics, str) or not isinstance(metrics, Iterable):
        metrics = [metrics]
    by_name: dict[str, Metric] = {}
    for metric in map(resolve_metric, metrics):
        if by_name.setdefault(metric.name, metric) is not metric:
            raise InputError(
                f'Two metrics are named "{metric.name}". Name them: metrics={{"a": ..., "b": ...}}.'
            )
    return by_name


def resolve_optional_metric(metric: MetricLike | None) -> Metric | None:
    """Return `metric` resolved, or None to let an analysis choose its default."""
    return None if metric is None else resolve_metric(metric)

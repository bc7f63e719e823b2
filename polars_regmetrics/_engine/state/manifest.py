"""What a saved state means. docs/monitoring.md describes the format."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, TypedDict

from polars_regmetrics._core.errors import InputError

FORMAT_VERSION = 2
_SHARED_FIELDS = (
    "actual", "weight", "cluster", "time", "is_time_named", "is_independent", "detects_series",
    "series", "cutoff", "forecast_date", "average", "season", "computed_roles",
    "fold", "by", "every", "metrics",
)  # fmt: skip
# Version 1 does not record whether its metrics were the default ones.
_FIRST_DEFAULTS = (["mae", "rmse", "bias"], ["wis"])

type Spellings = list[tuple[str | None, str | None]]
"""Pairs of a value as text, or None for null, and a cell that was read as it."""


class HashedKey(TypedDict):
    """The `columns` whose labels a key hashes, and whether several share a code."""

    columns: list[str]
    is_bucketed: bool


@dataclass(frozen=True)
class Manifest:
    """The roles, keys and metrics of a state, as JSON values."""

    actual: str | None
    weight: str | None
    cluster: str | None
    time: str | None
    is_time_named: bool
    is_independent: bool
    detects_series: bool
    series: list[str]
    cutoff: str | None
    forecast_date: str | None
    average: str | None
    season: int | None
    computed_roles: list[str]
    """The roles that were expressions, whose names do not identify them."""
    is_from_text: bool
    """Whether a reader guessed the keys' dtypes from this state's rows alone."""
    by: list[str]
    detected_series: list[str]
    every: str | float | None
    models: dict[str, str | list[float]]
    """For each model: "point", "samples", or its quantile levels."""
    metrics: dict[str, dict[str, Any]]
    """For each output name: the metric's `name`, `definition` and `parameters`."""
    default_metrics: list[str]
    terms: list[list[list[Any]]]
    """For each per-row term, the references under which definitions compute it."""
    format_version: int = FORMAT_VERSION
    has_default_metrics: bool = False
    """Whether the models decided the metrics, so that other states may have more or fewer."""
    is_time_exact: bool = False
    """Whether truncating the time to `every` changed none."""
    has_derived_horizon: bool = False
    has_varying_actuals: bool = False
    optional_levels: Mapping[str, list[float]] = frozendict()
    """For each forecast whose rows differ in their levels, those that some lack."""
    separate_points: Sequence[str] = ()
    """The forecasts that have a point prediction besides their median."""
    spellings: Mapping[str, Spellings] = frozendict()
    """For each key that was parsed from text, the values that were not written as they print."""
    hashed_keys: Mapping[str, HashedKey] = frozendict()
    fold: Sequence[str] = ()
    repeat_count: float = 1
    """With `fold`, how often the state scores each observation."""

    @property
    def key_names(self) -> list[str]:
        """The columns that identify a cell, without the detected series."""
        names = [*self.by, *self.series, *self.fold, self.cluster, self.forecast_date, self.time]
        return list(dict.fromkeys(name for name in names if name is not None))

    def to_json(self) -> str:
        """Return the manifest with its format version."""
        return json.dumps(asdict(self), allow_nan=False)

    def get_comparable(self, field: str) -> object:
        """Return `field` without what does not affect the sums, such as the order of the keys."""
        value = getattr(self, field)
        if field == "metrics":
            return {label: (m["definition"], m["parameters"]) for label, m in value.items()}
        return sorted(value) if isinstance(value, list | tuple) else value


def parse_manifest(text: str, source: str) -> Manifest:
    """Return the manifest in `text`. A KeyError, TypeError or ValueError means it is damaged."""
    values = json.loads(text)
    if (version := values["format_version"]) not in range(1, FORMAT_VERSION + 1):
        raise InputError(
            f'"{source}" has the state format version {version!r}, and this release reads up to '
            f"{FORMAT_VERSION}. Upgrade polars-regmetrics."
        )
    if version == 1:
        values["has_default_metrics"] = values["default_metrics"][:3] in _FIRST_DEFAULTS
    return Manifest(**values)


def list_shared_metrics(manifests: Sequence[Manifest]) -> dict[str, dict[str, Any]]:
    """Return the metrics of the first of `manifests` that all the others have."""
    return {
        label: metric
        for label, metric in manifests[0].metrics.items()
        if all(label in each.metrics for each in manifests)
    }


def check_mergeable(manifests: Sequence[tuple[str, Manifest]]) -> None:
    """Raise InputError unless all `manifests`, each with its file's name, mean the same."""
    (first_source, first), models = manifests[0], dict[str, tuple[str, object]]()

    def build_error(field: str, *sides: tuple[str, object]) -> InputError:
        values = ", but ".join(f'"{source}" has {value!r}' for source, value in sides)
        return InputError(
            f"The states differ in {field}: {values}. Load them separately, or save them alike."
        )

    has_defaults = all(each.has_default_metrics for _, each in manifests)
    is_intersected = has_defaults and list_shared_metrics([each for _, each in manifests])
    for source, manifest in manifests:
        for name, levels in manifest.models.items():
            kind = "quantiles" if isinstance(levels, list) else levels
            if (known := models.setdefault(name, (source, kind)))[1] != kind:
                raise build_error(f'predicted, for the model "{name}"', known, (source, kind))
        for field in _SHARED_FIELDS[: -1 if is_intersected else None]:
            if manifest.get_comparable(field) != first.get_comparable(field):
                a, b = (each.get_comparable(field) for each in (first, manifest))
                label = "by, their keys" if field == "by" else field
                raise build_error(label, (first_source, a), (source, b))

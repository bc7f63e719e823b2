"""When a model broke, and where."""

from collections.abc import Sequence

import polars as pl

from polars_regmetrics._analysis.base.context import AnalysisContext
from polars_regmetrics._analysis.base.defaults import choose_default_metric
from polars_regmetrics._analysis.base.estimation.sampling import is_total
from polars_regmetrics._analysis.incidents.space import IncidentOptions, SearchSpace
from polars_regmetrics._analysis.incidents.tracking import (
    IncidentTracker,
    Row,
    carry_row,
    read_rows,
)
from polars_regmetrics._analysis.segments import candidates
from polars_regmetrics._core.columns import Columns
from polars_regmetrics._core.errors import InputError, format_names
from polars_regmetrics._core.incident_schema import build_incident_schema
from polars_regmetrics._definition.metric import Metric
from polars_regmetrics._definition.naming import resolve_metric
from polars_regmetrics._engine.binning.profile import ColumnProfile
from polars_regmetrics._inference.rises import MIN_REFERENCE_SLOTS


def is_searchable(context: AnalysisContext, metric: Metric) -> bool:
    """Return whether `metric` is built from means, so that slots and segments add up to it."""
    model = next(iter(context.list_scorable_models(metric).values()))
    return metric.kind == "sums" and not is_total(context.builder.plan_metric(metric, model))


def list_default_metrics(context: AnalysisContext, leading: Metric) -> list[Metric]:
    """Return `leading` for the size of the errors, and their bias where the data has one."""
    bias, roles = resolve_metric("bias"), context.roles
    has_bias = roles.has_metric(bias) and any(map(bias.can_score, roles.models.values()))
    return [leading, *[bias] * (has_bias and not leading.is_equivalent(bias))]


def find_incidents(
    context: AnalysisContext,
    columns: Columns,
    metric: Metric | None,
    options: IncidentOptions,
    previous: pl.DataFrame | None,
) -> pl.DataFrame:
    """See `Audit.find_incidents`."""
    if metric is not None and not is_searchable(context, metric):
        raise InputError(
            f"find_incidents needs a metric that is built from means, and {metric.name} is not. "
            "Use one such as mae, rmse, wape, bias or pinball."
        )
    time_names = context.time_names
    # Each cutoff has the same mix of horizons, which the times of the actuals do not.
    context = context.with_origin_time().with_pooled_rows()
    names = candidates.list_segment_names(context.schema, columns)
    context = context.cache_inputs([metric] if metric else [], names, reads_time=True)
    if columns is None:
        found = candidates.build_free_profiles(context, options.depth, ignored_names=time_names)
        candidates.log_exclusions(found)
    elif times := [name for name in names if name in context.time_names]:
        raise InputError(
            f"columns has the time {format_names(times)}, which is always searched. Omit it."
        )
    else:
        found = candidates.build_named_profiles(context, names, options.depth)
    metrics = [metric] if metric else list_default_metrics(context, choose_default_metric(context))
    return search_incidents(found.context, found.profiles, metrics, options, previous)


def search_incidents(
    context: AnalysisContext,
    profiles: Sequence[ColumnProfile],
    metrics: Sequence[Metric],
    options: IncidentOptions,
    previous: pl.DataFrame | None = None,
) -> pl.DataFrame:
    """Return the incidents in the segments of `profiles`, by any of `metrics`."""
    space = SearchSpace(context, profiles, metrics, options)
    schema = build_incident_schema(space.timeline.time.dtype)
    known = [] if previous is None else read_rows(previous, schema["start"], "previous")
    names = dict.fromkeys(
        s.model for s in space.signals if len(space.timeline) > MIN_REFERENCE_SLOTS
    )

    def track_model(name: str) -> list[Row]:
        tracker = IncidentTracker(space, [s for s in space.signals if s.model == name], options)
        return tracker.update_incidents([row for row in known if row["predicted"] == name])

    rows = [row for rows in context.map_tasks(track_model, names) for row in rows]
    rows += (carry_row(row) for row in known if row["predicted"] not in names)
    table = pl.DataFrame(rows, schema)
    order = pl.col("end").is_null(), pl.col("impact").fill_nan(None).round_sig_figs(11)
    return table.sort(*order, descending=True, nulls_last=True, maintain_order=True)

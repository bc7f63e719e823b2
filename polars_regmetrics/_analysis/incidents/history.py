"""An incident's segment and the other rows over time."""

import polars as pl

from polars_regmetrics._analysis.base.context import AnalysisContext
from polars_regmetrics._analysis.base.defaults import choose_dense_metric
from polars_regmetrics._analysis.incidents.signals import UNPREDICTED
from polars_regmetrics._analysis.incidents.timeline import Timeline
from polars_regmetrics._analysis.incidents.tracking import read_rows
from polars_regmetrics._analysis.scoring.evaluate import evaluate_groups
from polars_regmetrics._core.errors import InputError
from polars_regmetrics._definition.metric import Metric
from polars_regmetrics._definition.naming import resolve_metric
from polars_regmetrics._engine.planning.grouping import group_by_keys

_MAX_POINT_COUNT = 130


def compute_history(
    context: AnalysisContext,
    incidents: pl.DataFrame,
    metric: Metric | None = None,
    min_rows: int = 1,
) -> pl.DataFrame:
    """Return the `value` by `period` of the rows that are `inside` the segment, and of the others.

    The segment is that of the first row of `incidents`. A period has at least `min_rows` rows.
    """
    context = context.with_origin_time().with_pooled_rows()
    timeline = Timeline.from_context(context)
    (incident,) = read_rows(incidents.head(1), timeline.time.dtype, "incident")
    name, is_count = incident["predicted"], incident["metric"] == UNPREDICTED
    context = context.with_models({name: context.roles.get_model(name, "model")})
    metric = metric or (
        choose_dense_metric(context.roles) if is_count else resolve_metric(incident["metric"])
    )
    try:
        sql = timeline.parse_segment(incident["where"])
    except ValueError:
        raise InputError(
            f'The incident is not dated by "{timeline.time.name}". Pass a row of find_incidents '
            "on this data."
        ) from None
    # The row conditions of a selection follow the segment, and alone they select every row.
    is_inside = pl.lit(True) if sql is None else pl.sql_expr(sql).fill_null(False)
    start, stop = timeline.find_bounds(incident["start"], incident["end"])
    slot_count = len(timeline)
    # Periods are short enough to show the incident and its rows, and one begins with it.
    length = max(
        -(-slot_count // _MAX_POINT_COUNT),
        -(-min_rows * (stop - start) // max(incident["n"], 1)),
        1,
    )
    length = min(length, max(stop - start, 1))
    slot = timeline.key.expr.cast(pl.Int64)
    first_slot = pl.when(slot < slot_count).then(
        ((slot - start) // length * length + start).clip(0)
    )
    table = evaluate_groups(
        context, group_by_keys(slot=first_slot, inside=is_inside), {"value": metric}, None
    )
    table = table.drop_nulls("slot").with_columns(
        **(
            {"value": pl.col(UNPREDICTED).cast(pl.Float64), "n": pl.col("n") + pl.col(UNPREDICTED)}
            if is_count
            else {}
        )
    )
    table = table.filter(
        pl.col("n") >= min_rows, ~pl.lit(pl.Series(timeline.is_sentinel())).gather("slot")
    )
    return table.select(
        "predicted",
        **{key: pl.lit(incident[key]) for key in ("metric", "segment")},
        **{key: pl.lit(incident[key], timeline.time.dtype) for key in ("start", "end")},
        period=pl.lit(timeline.starts).gather("slot"),
        inside="inside",
        n="n",
        value="value",
    )

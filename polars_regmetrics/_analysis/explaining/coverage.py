"""How often the actuals fall below the quantiles of forecasts, and inside their intervals."""

import polars as pl

from polars_regmetrics import metrics
from polars_regmetrics._analysis.base.context import AnalysisContext
from polars_regmetrics._analysis.scoring.evaluate import (
    INTERVAL_SUFFIXES,
    combine_model_tables,
    evaluate_groups,
)
from polars_regmetrics._core.errors import InputError
from polars_regmetrics._definition.metric import MetricDefinition
from polars_regmetrics._definition.rows import Rows
from polars_regmetrics._engine.planning.grouping import GroupKeys

_COVERAGE_SCHEMA = pl.Schema(
    {"kind": pl.String()}
    | dict.fromkeys(
        ["level", "observed", "observed_lo", "observed_hi", "width", "p_value"], pl.Float64()
    )
)


def _compute_share_below(rows: Rows, level: float) -> pl.Expr:
    return rows.mean(rows.actual <= rows.forecast(level))


_SHARE_BELOW = MetricDefinition(_compute_share_below, bounds=(0, 1))


def compute_coverage(context: AnalysisContext, ci: float) -> pl.DataFrame:
    """Return the share of actuals up to each quantile and inside each central interval.

    An interval's `p_value` tests that its coverage equals its level.
    """
    context.require_rows("The coverage of each quantile")
    if not (forecasts := context.roles.quantile_views):
        raise InputError(
            "This chart needs a quantile forecast among the models: prm.quantiles or prm.samples."
        )

    def build_table(name: str) -> pl.DataFrame:
        levels, central = forecasts[name].columns_by_level, forecasts[name].central_levels
        rates = {("quantile", level): _SHARE_BELOW(level) for level in levels}
        rates |= {("interval", level): metrics.coverage(level) for level in central}
        requested = {f"{kind} {level}": metric for (kind, level), metric in rates.items()}
        requested |= {f"interval width {level}": metrics.interval_width(level) for level in central}
        model_context = context.with_models({name: forecasts[name]})
        values = evaluate_groups(model_context, GroupKeys(), requested, ci, has_p_values=True).row(
            0, named=True
        )
        rows = [
            (
                kind,
                level,
                *(values[f"{kind} {level}{suffix}"] for suffix in INTERVAL_SUFFIXES),
                values.get(f"{kind} width {level}"),
                values.get(f"{kind} {level}_p"),
            )
            for kind, level in rates
        ]
        return pl.DataFrame(rows, _COVERAGE_SCHEMA, orient="row")

    return combine_model_tables(context, forecasts, build_table)

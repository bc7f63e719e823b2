"""`metric_chart`, which draws any table."""

from collections.abc import Sequence

import polars as pl
lazy import altair as alt

from polars_regmetrics._charts.drawing import ChartStyle, list_models, to_altair_chart
from polars_regmetrics._charts.formatting import get_column_unit, get_metric_title
from polars_regmetrics._charts.metric_charts import plot_dots, plot_lines
from polars_regmetrics._charts.result_tables import join_labels
from polars_regmetrics._core.columns import to_expr, to_float
from polars_regmetrics._core.errors import InputError, build_name_error

_MAX_CHART_ROWS = 5000
_NON_KEY_COLUMNS = {"predicted", "partial", "baseline", "verdict", "passed", "recommended", "where"}
_COUNT_COLUMNS = {"n", "n_missing", "n_unpredicted", "len", "count", "rank"}


def metric_chart(
    frame: pl.DataFrame,
    metric: str,
    by: str | Sequence[str] | None = None,
    *,
    percent: bool | None = None,
) -> alt.LayerChart:
    """Draw one column of any result, with intervals where it has `<metric>_lo` and `<metric>_hi`.

    Args:
        frame: An audit's table, or a plain `group_by(...).agg(...)`.
        metric: The column to draw.
        by: The columns that label each row. By default, the table's keys. A date gives a line.
        percent: Whether to show the values as percentages. By default, true where `metric` is the
            name of a metric whose unit is a fraction, such as "wape".

    Returns:
        An Altair chart.

    Raises:
        InputError: `frame` is not a Polars table or has more than 5,000 rows, a column does not
            exist, or `metric` is not numeric.

    Examples:
        >>> frame = pl.DataFrame({"store": ["a", "b"], "y": [10, 20], "pred": [12, 15]})
        >>> table = prm.audit(frame, actual="y", predicted="pred").evaluate("store", metrics="wape")
        >>> chart = prm.report.metric_chart(table, "wape")
        >>> chart.to_dict()["layer"][0]["encoding"]["x"]["axis"]
        {'format': '~%', 'title': 'WAPE'}
    """
    if not isinstance(frame, pl.DataFrame | pl.LazyFrame):
        raise InputError(
            f"frame has type {type(frame).__name__}, expected a Polars DataFrame. "
            "metric_chart takes a table, such as audit.evaluate(...)."
        )
    frame = frame.lazy().collect()
    keys = (
        _infer_key_columns(frame, metric)
        if by is None
        else [by]
        if isinstance(by, str)
        else list(by)
    )
    for name in (metric, *keys):
        if name not in frame.schema:
            raise build_name_error("column", name, frame.schema)
    if frame.height > _MAX_CHART_ROWS:
        raise InputError(
            f"frame has {frame.height:,} rows, expected at most {_MAX_CHART_ROWS:,}. "
            f'Filter the table first, as in .top_k(30, by="{metric}").'
        )
    has_models = "predicted" in frame.columns and "predicted" not in keys
    columns = {
        "value" + suffix: to_float(to_expr(metric + suffix), frame.schema[metric + suffix], metric)
        for suffix in ("", "_lo", "_hi")
        if metric + suffix in frame.columns
    }
    columns["predicted"] = pl.col("predicted") if has_models else pl.lit(metric)
    columns |= {name: pl.col(name) for name in ("n", "partial") if name in frame.columns}
    if percent is None:
        percent = get_column_unit(metric) == "fraction"
    title, unit = get_metric_title(metric), "fraction" if percent else "number"
    if keys and (keys[0] == "period" or frame.schema[keys[0]] in (pl.Date, pl.Datetime)):
        if names := [*(["predicted"] if has_models else []), *keys[1:]]:
            columns["predicted"] = pl.lit(join_labels(frame, names))
        table = frame.select(period=to_expr(keys[0]), **columns)
        return to_altair_chart(plot_lines(table, ChartStyle(list_models(table)), title, unit))
    label = pl.lit(join_labels(frame, keys)) if keys else columns["predicted"]
    table = frame.select(segment=label, **columns)
    return to_altair_chart(plot_dots(table, ChartStyle(list_models(table)), title, unit))


def _infer_key_columns(frame: pl.DataFrame, metric: str) -> list[str]:
    if "segment" in frame.columns and "where" in frame.columns:
        return ["segment"]
    names = frame.columns
    if "predicted" in names:
        keys = [*names[: names.index("predicted")], *(["split"] if "split" in names else [])]
        return [name for name in keys if name not in _NON_KEY_COLUMNS]
    keys = [name for name in names if name not in {metric, *_COUNT_COLUMNS}]
    labels = [name for name in keys if not frame.schema[name].is_float()]
    return labels or [name for name in keys if name == names[0]]

"""Reads the model, the level and the value of each row of a long table."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import polars as pl

from polars_regmetrics._core.columns import Column, to_expr
from polars_regmetrics._core.errors import InputError, format_names
from polars_regmetrics._core.quantile_names import HUB_TYPE
from polars_regmetrics._core.roles import PointPrediction, QuantileForecast, Roles
from polars_regmetrics._core.schema import is_label_dtype, resolve_float
from polars_regmetrics._io.files.column_types import MISSING_PATTERN

MODEL, LEVEL, VALUE = "§model", "§level", "§value"

_POINT_TYPES = ("mean", "point")
_OTHER_HUB_TYPES = ("cdf", "pmf")


@dataclass(frozen=True)
class LongLayout:
    """The columns that tell apart the rows of one forecast, and the caller's `keys`."""

    model: str | None
    quantile_level: str | None
    sample_id: str | None
    keys: Sequence[str]
    is_joined: bool
    """Whether the actuals came from another table, in which `keys` identify a row."""
    output_type: str | None = None

    @property
    def index_names(self) -> list[str]:
        """The columns whose values become columns of the wide table."""
        names = (self.model, self.output_type, self.quantile_level, self.sample_id)
        return [name for name in names if name is not None]


def _normalize_text(name: str) -> pl.Expr:
    return to_expr(name).cast(pl.String).str.strip_chars().str.to_lowercase()


def _parse_levels(rows: pl.DataFrame, name: str) -> pl.Series:
    """Return the levels in the column `name`, which are null for a point forecast."""
    if is_label_dtype(rows.schema[name]):
        text = _normalize_text(name).replace("median", "0.5").str.replace(",", ".", literal=True)
        level = text.cast(pl.Float64, strict=False)
        is_point = text.str.contains(MISSING_PATTERN) | text.is_in(_POINT_TYPES)
        for cell in rows.filter(level.is_null(), ~is_point)[name].head(1):
            raise InputError(
                f'quantile_level="{name}" has the value "{cell}", expected a number such as 0.1. '
                "Correct it, or filter out the rows that are not quantiles."
            )
    else:
        level = resolve_float(rows.schema, name)
    digit_count = 6 if rows.schema[name] == pl.Float32 else 9
    levels = rows.select(level.round(digit_count).fill_nan(None)).to_series()
    for value in levels.filter(~levels.is_between(0, 1, "none")).head(1):
        raise InputError(
            f'quantile_level="{name}" has the value {value:g}, expected one above 0 and below 1. '
            "Divide percentages by 100, and drop 0 and 1."
        )
    return levels


def _select_output_types(rows: pl.DataFrame, layout: LongLayout) -> pl.DataFrame:
    """Drop the rows of a forecast hub whose `output_type` is not the one to score."""
    kind = _normalize_text(HUB_TYPE)
    others = ("sample",) if layout.sample_id is None else ("quantile", "median", *_POINT_TYPES)
    is_other = kind.is_in([*others, *_OTHER_HUB_TYPES]).fill_null(False)
    if len(names := rows.filter(is_other)[HUB_TYPE].unique().sort()):
        logging.getLogger("polars_regmetrics").warning(
            "Rows whose %s is %s are not scored.", HUB_TYPE, format_names(names)
        )
    return rows.filter(~is_other)


def _add_levels(rows: pl.DataFrame, layout: LongLayout) -> pl.DataFrame:
    if layout.sample_id is not None:
        return rows.with_columns(to_expr(layout.sample_id).alias(LEVEL))
    if layout.quantile_level is None:
        return rows.with_columns(pl.lit(None, pl.Float64).alias(LEVEL))
    rows = rows.with_columns(_parse_levels(rows, layout.quantile_level).alias(LEVEL))
    if layout.output_type is None:
        return rows
    # A hub's median is a row of its own. It is redundant beside the quantile 0.5, and it is the
    # point forecast of a model without a mean or quantiles.
    is_median, level = _normalize_text(HUB_TYPE).eq_missing("median"), pl.col(LEVEL)
    rows = rows.filter(~(is_median & (level == 0.5).any().over(MODEL)))
    is_quantile = is_median & (~is_median).any().over(MODEL)
    return rows.with_columns(pl.when(is_quantile).then(0.5).otherwise(level).alias(LEVEL))


def read_long_rows(
    table: pl.DataFrame, roles: Roles, layout: LongLayout
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return the rows of forecasts and those with only an actual, both with the added columns."""
    (name, model), *other_models = roles.models.items()
    columns: list[tuple[float | None, Column]] = []
    if isinstance(model, QuantileForecast) and layout.index_names == [layout.model]:
        columns += model.columns_by_level.items()
        columns += [] if model.point is None else [(None, model.point)]
    elif isinstance(model, PointPrediction):
        columns.append((None, model.point_column))
    if other_models or not columns:
        raise InputError("A long table has one column of predictions. Name it alone in predicted=.")
    if layout.output_type is not None:
        table = _select_output_types(table, layout)
    label = pl.lit(name) if layout.model is None else to_expr(layout.model).cast(pl.String)
    rows = _add_levels(table.with_columns(label.alias(MODEL)), layout)
    rows = pl.concat(
        rows.with_columns(
            resolve_float(table.schema, column).alias(VALUE),
            pl.col(LEVEL) if level is None else pl.lit(level).alias(LEVEL),
        )
        for level, column in columns
    )
    is_empty = pl.col(VALUE).is_null()
    if layout.model is None:
        is_actual = is_empty & pl.col(LEVEL).is_null()
    else:
        # R writes a missing label as NA, which a file reader must keep as a label.
        labels = rows[MODEL].unique().drop_nulls()
        markers = labels.filter(labels.str.contains(MISSING_PATTERN))
        is_actual = pl.col(MODEL).is_null() | (pl.col(MODEL).is_in(markers.implode()) & is_empty)
    forecasts, actuals = rows.filter(~is_actual), rows.filter(is_actual)
    if forecasts.is_empty():
        raise InputError(
            f'No row has a value in "{layout.index_names[0]}", so there is no forecast.'
        )
    blank_names = [
        column.name
        for column in actuals.select(pl.selectors.string())
        if column.count() and column.str.contains(MISSING_PATTERN).all()
        if not forecasts[column.name].is_in(column.unique().implode()).any()
    ]
    return forecasts, actuals.with_columns(pl.lit(None, pl.String).alias(n) for n in blank_names)

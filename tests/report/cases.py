"""Reports on edge-case inputs, shared by the report tests and the browser tests."""

from functools import cache

import numpy as np
import polars as pl

import polars_regmetrics as prm
from tests.backtests.samples import create_audit
from tests.helpers import (
    FLIGHT_COLUMNS,
    build_sample_frame,
    build_synthetic_flights,
    replace_values,
)

MARKUP_TEXT = "</script><b>x"
SPECIAL_LABELS = [MARKUP_TEXT, "=1+1", "O'Hare", "other", "__proto__", "a\u2028\"'\\"]
FLIGHT_PREDICTIONS = {
    "ridge": "ridge",
    "gbm": "gbm",
    "gbm_mae": prm.quantiles({0.1: "q10", 0.5: "q50", 0.9: "q90"}),
}


def build_flights_report(frame, columns=FLIGHT_COLUMNS):
    audit = frame.reg.audit(actual="actual", predicted=FLIGHT_PREDICTIONS)
    return audit.report(columns, split="split", unit="min")


def build_label_frame():
    """Return `SPECIAL_LABELS`, the first with large errors, and twelve labels of one row each."""
    labels = SPECIAL_LABELS * 150 + [f"secret{index}" for index in range(12)]
    frame = build_sample_frame(len(labels)).with_columns(g=pl.Series(labels))
    return frame.with_columns(p=pl.col("p") + 9 * (pl.col("g") == MARKUP_TEXT))


def _build_report(frame, **roles):
    return frame.reg.audit(**(roles or {"actual": "y", "predicted": ["p", "base"]})).report("g")


def _build_markup_report():
    names = {"g": f"{MARKUP_TEXT}.a[0]", "p": f"'{MARKUP_TEXT}\\", "y": "{{ 7 * 7 }}<!--"}
    frame = build_label_frame().rename(names)
    audit = frame.reg.audit(actual=names["y"], predicted=[names["p"], "base"])
    return audit.report(names["g"], title=MARKUP_TEXT, baseline="base")


def _build_nan_report():
    frame = replace_values(build_sample_frame(2000), ["p"], range(40), np.nan)
    return _build_report(replace_values(frame, ["p"], [50, 51], None))


def _build_long_names_report():
    prefix = "gradient_boosted_trees_with_holiday_and_promotion_features_v"
    frame = build_sample_frame(900).with_columns(g=pl.format("{}{}", pl.lit("x" * 59), "g"))
    return _build_report(frame, actual="y", predicted={f"{prefix}1": "p", f"{prefix}2": "base"})


CASES = {
    "every section": lambda: build_flights_report(build_synthetic_flights(), ["dest", "distance"]),
    "ten rows": lambda: _build_report(build_sample_frame(10)),
    "one row": lambda: _build_report(build_sample_frame(1)),
    "500 segment values": lambda: _build_report(
        build_sample_frame(20_000, groups=500).with_columns(g=pl.format("store number {}", "g"))
    ),
    "no actuals": lambda: _build_report(
        build_sample_frame(2000).select("g", e=pl.col("y") - pl.col("p")), error="e"
    ),
    "constant target": lambda: _build_report(
        build_sample_frame(2000).with_columns(pl.col("p", "base") - pl.col("y") + 5, y=5)
    ),
    "zero errors": lambda: _build_report(build_sample_frame(200).with_columns(p="y", base="y")),
    "extreme outlier": lambda: _build_report(
        replace_values(build_sample_frame(2000), ["p"], [7], 3e6)
    ),
    "NaN predictions": _build_nan_report,
    "backtest": lambda: create_audit().report("region"),
    "long names": _build_long_names_report,
    "special labels": lambda: _build_report(build_label_frame()),
    "markup in names": _build_markup_report,
}


@cache
def get_case_report(name):
    return CASES[name]()

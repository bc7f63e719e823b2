"""This package's side of each timing benchmark. It uses only the public API and imports no peer."""

from collections.abc import Callable
from dataclasses import dataclass, field
from operator import methodcaller

import numpy as np
import polars as pl

import polars_regmetrics as prm
from benchmarks import datasets
from benchmarks.handwritten import (
    FIVE_METRICS,
    THREE_METRICS,
    aggregate_groups,
    format_output_name,
)
from benchmarks.timing import run_python

DEPENDENCE_ROLES = {"independent": {"independent": True}, "time": {}, "cluster": {"cluster": "d"}}
FORECAST = prm.quantiles({0.1: "lo", 0.5: "p", 0.9: "hi"})
TWENTY_METRICS = [
    *("mae", "mse", "rmse", "mape", "smape", "r2", "explained_variance", "msle", "rmsle"),
    *("log_cosh", "poisson_deviance", "gamma_deviance", "tweedie_deviance:1.5"),
    *(f"pinball:{level}" for level in (0.1, 0.25, 0.5, 0.9)),
    *(f"huber:{delta}" for delta in (1, 2, 5)),
]


def create_audit(data, predicted="p", **roles):
    return prm.audit(data, actual="y", predicted=predicted, **roles)


def evaluate_with_audit(frame, metric_names=FIVE_METRICS, by="g", models=("p",), weight=None):
    return create_audit(frame, models, weight=weight).evaluate(by, metrics=metric_names)


def evaluate_with_expressions(frame, metric_names=FIVE_METRICS, by="g", models=("p",), weight=None):
    aggregates = {}
    for model in models:
        namespace = (prm.reg(model) if isinstance(model, str) else model).against("y")
        namespace = namespace.weighted(weight) if weight else namespace
        suffix = model if len(models) > 1 else "p"
        for name in metric_names:
            aggregates[format_output_name(name, suffix)] = namespace.metric(name)
    return aggregate_groups(frame, aggregates, by)


EVALUATORS = {"evaluate": evaluate_with_audit, "expression": evaluate_with_expressions}


def evaluate_intervals(frame, metrics=None, **roles):
    return create_audit(frame, **roles).evaluate("g", metrics=metrics, ci=0.95)


def list_segments(frame):
    return create_audit(frame).segments(datasets.SEARCH_COLUMNS, depth=2, metrics=THREE_METRICS)


def search_segments(frame):
    return create_audit(frame).worst_segments(datasets.SEARCH_COLUMNS)


def render_report(data):
    return create_audit(data).report(datasets.AUDIT_SEGMENT_COLUMNS).to_html()


SCALE_WORKLOADS = {
    "`evaluate`, intervals and a median": lambda paths: evaluate_intervals(
        paths, ["mae", "rmse", "median_ae"]
    ),
    "`worst_segments`": lambda paths: create_audit(paths).worst_segments(
        datasets.AUDIT_SEGMENT_COLUMNS
    ),
    "`report`": render_report,
}


def run_flights_report(path):
    """Run `regmetrics report` on the flights at `path`, and write the page beside them."""
    options = ["--actual=actual", "--predicted=ridge", "-o", path.with_suffix(".html")]
    options += [f"--segments={name}" for name in datasets.FLIGHTS_SEGMENT_COLUMNS]
    run_python("-m", "polars_regmetrics", "report", path, *options)


@dataclass(frozen=True)
class Feature:
    """One `Audit` call on `datasets.generate_sweep_frame`."""

    call_method: Callable
    extra_columns: list[str] | None  # The columns read besides `y` and `p`. None means all.
    result_column: str  # The column on which all implementations must agree.
    command: list[str] | None = None
    models: tuple[str, ...] = ("p",)

    def run_method(self, data):
        return self.call_method(create_audit(data, self.models, independent=True))

    def run_command(self, path):
        options = ["--actual=y", "--predicted=p", "--independent", "--format=csv"]
        return run_python("-m", "polars_regmetrics", *self.command, path, *options)


FEATURES = {
    "evaluate": Feature(
        methodcaller("evaluate", "g", metrics=FIVE_METRICS),
        ["g"],
        "r2",
        ["evaluate", "--by=g", *(f"--metric={name}" for name in FIVE_METRICS)],
    ),
    "intervals": Feature(
        methodcaller("evaluate", "g", metrics="mae", ci=0.95),
        ["g"],
        "mae",
        ["evaluate", "--by=g", "--metric=mae", "--ci=0.95"],
    ),
    "median": Feature(
        methodcaller("evaluate", "g", metrics="median_ae"),
        ["g"],
        "median_ae",
        ["evaluate", "--by=g", "--metric=median_ae"],
    ),
    "compare": Feature(
        methodcaller("compare", "q", by="g", metric="mae"),
        ["g", "q"],
        "diff",
        ["compare", "--predicted=q", "--baseline=q", "--by=g", "--metric=mae"],
        models=("p", "q"),
    ),
    "over_time": Feature(methodcaller("over_time", "1mo", metrics="mae", ci=None), ["day"], "mae"),
    "split_gap": Feature(
        methodcaller("split_gap", "split", by="g", metric="mae"),
        ["g", "split"],
        "value",
        ["split-gap", "--split=split", "--by=g", "--metric=mae"],
    ),
    "segments": Feature(
        methodcaller("segments", ["a", "b", "c"], depth=2, metrics="mae"),
        ["a", "b", "c"],
        "mae",
        ["segments", "--by=a", "--by=b", "--by=c", "--depth=2", "--metric=mae"],
    ),
    "diagnose": Feature(methodcaller("diagnose"), [], "top10_share_mse", ["diagnose"]),
    "worst_rows": Feature(methodcaller("worst_rows"), None, "error"),
    "check": Feature(
        methodcaller("check", "mae < 100", by="g"),
        ["g"],
        "mae",
        ["check", "--require=mae < 100", "--by=g"],
    ),
    "compute_calibration": Feature(
        methodcaller("compute_calibration"), [], "mean_actual", ["compute-calibration"]
    ),
    "decompose_score": Feature(
        methodcaller("decompose_score"), [], "miscalibration", ["decompose-score"]
    ),
    "decompose_change": Feature(
        methodcaller("decompose_change", "split", "train", "g", metric="mae"),
        ["g", "split"],
        "rate_effect",
        ["decompose-change", "--split=split", "--reference=train", "--by=g", "--metric=mae"],
    ),
}
INTERFACES = ["DataFrame", "LazyFrame", "pandas", "Parquet", "CSV", "command line"]


def convert_input(frame, interface, directory):
    """Return `frame` as the input of `interface`. A file is written to `directory`."""
    match interface:
        case "DataFrame":
            return frame
        case "LazyFrame":
            return frame.lazy()
        case "pandas":
            return frame.to_pandas()
        case "CSV":
            frame.write_csv(path := directory / "predictions.csv")
        case _:
            frame.write_parquet(path := directory / "predictions.parquet")
    return path


def select_feature_runners(interface):
    """Return, by name, a function of the input for each feature that `interface` offers."""
    if interface == "command line":
        return {name: feature.run_command for name, feature in FEATURES.items() if feature.command}
    return {name: feature.run_method for name, feature in FEATURES.items()}


@dataclass(frozen=True)
class Shape:
    """A variation of the input, and the arguments that the evaluators need for it."""

    transform_frame: Callable = lambda frame: frame
    arguments: dict = field(default_factory=dict)

    def generate_frame(self, row_count):
        group_count = min(10_000, row_count // 50)
        return self.transform_frame(datasets.generate_predictions(row_count, group_count))


def _assign_skewed_keys(frame):
    keys = np.random.default_rng(3).zipf(1.3, frame.height)
    return frame.with_columns(g=keys.clip(max=frame.height // 300 + 5))


def _mask_actuals(frame):
    is_present = pl.Series(np.random.default_rng(3).random(frame.height) > 0.1)
    return frame.with_columns(pl.when(is_present).then(pl.col("y")))


_KEY = pl.col("g")
_TWO_KEYS = {"by": ["g", "h"]}
_EXTRA_MODELS = {f"p{index}": pl.col("p") + index for index in range(19)}
SHAPES = {
    "integer keys": Shape(),
    "text keys": Shape(methodcaller("with_columns", g=pl.format("store {}", _KEY))),
    "two keys": Shape(methodcaller("with_columns", g=_KEY // 20, h=_KEY % 20), _TWO_KEYS),
    "text and integer keys": Shape(
        methodcaller("with_columns", g=pl.format("s{}", _KEY % 20), h=_KEY // 20), _TWO_KEYS
    ),
    "skewed keys": Shape(_assign_skewed_keys),
    "sorted keys": Shape(methodcaller("sort", "g")),
    "sparse keys": Shape(methodcaller("with_columns", _KEY.hash())),
    "up to a million groups": Shape(
        lambda frame: datasets.generate_predictions(frame.height, min(1_000_000, frame.height // 5))
    ),
    "weights": Shape(arguments={"weight": "w"}),
    "10% nulls": Shape(_mask_actuals),
    "Float32": Shape(methodcaller("cast", {"y": pl.Float32, "p": pl.Float32})),
    "200 unused columns": Shape(
        methodcaller("with_columns", **{f"x{index}": "w" for index in range(200)})
    ),
    "20 models": Shape(
        methodcaller("with_columns", **_EXTRA_MODELS), {"models": ["p", *_EXTRA_MODELS]}
    ),
}

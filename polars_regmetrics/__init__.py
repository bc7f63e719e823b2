"""How wrong a regression or forecast model is, where, and whether a difference is real.

Importing the package registers `.reg` on Polars expressions, DataFrames and LazyFrames.
"""

from polars_regmetrics import metrics
from polars_regmetrics._audit import Audit, audit, load_state
from polars_regmetrics._audit.flattening import flatten_metrics
from polars_regmetrics._core.errors import InputError
from polars_regmetrics._definition.decorator import metric
from polars_regmetrics._definition.metric import Metric
from polars_regmetrics._definition.rows import Rows
from polars_regmetrics._definition.scorer import make_scorer
from polars_regmetrics._expr.namespace import quantiles, reg, samples
from polars_regmetrics.metrics._naive_scale import naive_scale
lazy import polars_regmetrics.report as report  # It needs Altair, which is slow to import.

__version__ = "0.1.0"
__all__ = [
    "Audit",
    "InputError",
    "Metric",
    "Rows",
    "audit",
    "flatten_metrics",
    "load_state",
    "make_scorer",
    "metric",
    "metrics",
    "naive_scale",
    "quantiles",
    "reg",
    "report",
    "samples",
]

"""Show that the 0.9 quantile is optimal when under-prediction costs 9 times over-prediction."""

from pathlib import Path

import numpy as np
import polars as pl
from sklearn.ensemble import HistGradientBoostingRegressor

import polars_regmetrics as prm

rng = np.random.default_rng(0)
price = rng.uniform(1, 10, (12_000, 1))
demand = rng.gamma(4, 25 / price[:, 0])
train, test = slice(8000), slice(8000, None)

levels = {0.1: "q10", 0.5: "q50", 0.9: "q90"}
frame = pl.DataFrame({"demand": demand[test]})
for level, name in levels.items():
    model = HistGradientBoostingRegressor(
        loss="quantile", quantile=level, max_depth=3, random_state=0
    )
    model.fit(price[train], demand[train])
    frame = frame.with_columns(pl.Series(name, model.predict(price[test])))

point_audit = frame.reg.audit(actual="demand", predicted=list(levels.values()))
print(
    point_audit.evaluate(
        metrics={"mae": "mae", "cost": prm.metrics.asymmetric_mae(under=9, over=1)}
    )
)

forecast_audit = frame.reg.audit(actual="demand", predicted={"forecast": prm.quantiles(levels)})
interval = forecast_audit.evaluate(
    metrics={"coverage": "coverage:0.8", "width": "interval_width:0.8"}, ci=0.95
)
print(interval.select("^coverage.*$", "width"))
Path("build").mkdir(exist_ok=True)
prm.report.quantile_coverage(forecast_audit).save("build/quantile_forecast.svg")

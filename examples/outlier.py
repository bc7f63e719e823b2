"""Show each loss's sensitivity to one outlier, its curve, its gradient and its best constant."""

from pathlib import Path

import altair as alt
import numpy as np
import polars as pl

import polars_regmetrics as prm

LOSSES = ["mae", "mse", "huber:1", "pinball:0.9"]

without_outlier, with_outlier = (
    pl.DataFrame({"e": [2, 3, 2, 3]}),
    pl.DataFrame({"e": [2, 3, 2, 3, 50]}),
)
actuals = pl.DataFrame({"y": [10, 12, 11, 13, 12, 100]})
table = pl.DataFrame(
    {
        "metric": name,
        "without": without_outlier.select(prm.reg("e").metric(name)).item(),
        "with_outlier": with_outlier.select(prm.reg("e").metric(name)).item(),
        "best_constant": actuals.select(prm.reg("y").best_constant(name)).item(),
    }
    for name in LOSSES
)
print(table.with_columns(growth=pl.col("with_outlier") / pl.col("without") - 1))

error_grid = pl.DataFrame({"error": np.arange(-150, 151) / 50})
curves = pl.concat(
    error_grid.with_columns(
        metric=pl.lit(name),
        loss=prm.reg("error").loss(name),
        gradient=prm.reg("error").gradient(name),
    )
    for name in LOSSES
)
lines = alt.Chart(curves).mark_line().encode(x="error", color="metric")
Path("build").mkdir(exist_ok=True)
(lines.encode(y="loss") | lines.encode(y="gradient")).save("build/outlier.svg")

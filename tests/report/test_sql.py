"""The SQL of a page selects its stated rows in Polars and in DuckDB."""

import datetime as dt
import json
import re

import duckdb
import numpy as np
import polars as pl

import polars_regmetrics as prm


def build_rows(row_count=9000):
    """Return NaN in a feature and a prediction, a zoned time, three splits and an incident."""
    rng, start = np.random.default_rng(0), dt.datetime(2026, 1, 1, tzinfo=dt.UTC)
    columns = {name: rng.normal(size=row_count) for name in ("x", "y")}
    columns["x"][::9] = np.nan
    frame = pl.DataFrame(columns).with_columns(
        p=pl.when(pl.row_index() % 50 == 0).then(np.nan).otherwise(0.0),
        shop=rng.choice(list("abc"), row_count),
        split=rng.choice(["train", "test", "holdout"], row_count),
        time=(start + pl.duration(minutes=10 * pl.row_index())).dt.convert_time_zone(
            "America/Lima"
        ),
    )
    is_broken = (pl.col("shop") == "a") & (pl.row_index() > 6000)
    is_degraded = (pl.col("x") > 1) & (pl.col("split") != "train")
    return frame.with_columns(pl.col("y") * (1 + 3 * is_broken) * (1 + 2 * is_degraded))


def test_every_condition_selects_its_stated_rows(tmp_path):
    frame = build_rows()
    frame.write_parquet(path := tmp_path / "rows.parquet")
    report = prm.audit(frame, actual="y", predicted="p").report(
        ["x", "shop", "time"], split="split"
    )
    data = json.loads(re.search(r'id="data">(.*?)</script>', report.to_html())[1])
    explorer = data["explorer"]
    conditions = [" AND ".join([where, *explorer["conditions"]]) for where in explorer["where"]]
    stated = list(zip(conditions, explorer["n"], strict=True))
    for columns in data["tables"]:
        if "where" in (table := {name: values for name, *values in columns}):
            stated += zip(table["where"], table["n"], strict=True)
    assert report.tables["incidents"].height
    assert any("'holdout'" in where for where, _ in stated)
    with duckdb.connect() as connection:
        connection.execute("SET TimeZone = 'Asia/Tokyo'")
        for where, row_count in stated:
            query = f"SELECT count(*) FROM read_parquet(?) WHERE {where}"
            assert connection.execute(query, [str(path)]).fetchone() == (row_count,), where
            assert frame.filter(pl.sql_expr(where)).height == row_count, where

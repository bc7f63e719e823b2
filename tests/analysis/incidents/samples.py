import datetime as dt

import numpy as np
import polars as pl

ROLES = {"actual": "y", "predicted": "p"}
DAY = pl.col("t")
IN_PAIR = (pl.col("region") == "north") & (pl.col("plan") == "pro")


def to_date(index):
    return dt.date(2026, 1, 1) + dt.timedelta(index)


def build_rows(scale=1, offset=0, day_count=60):
    """Return 600 rows a day, whose errors have a deviation of `scale` around `offset`."""
    rng, days = np.random.default_rng(0), np.arange(day_count).repeat(600)
    frame = pl.DataFrame(
        {
            "id": np.arange(len(days)),
            "t": days,
            "region": rng.choice(["east", "north", "south", "west"], len(days)),
            "plan": rng.choice(["free", "pro", "team"], len(days), p=[0.6, 0.3, 0.1]),
            "age": rng.integers(20, 70, len(days)),
            "y": rng.normal(100, 3, len(days)),
        }
    )
    noise = pl.Series(rng.normal(size=len(days)) * rng.lognormal(0, 0.05, day_count)[days])
    return frame.with_columns(
        day=to_date(0) + pl.duration(days=DAY), p=pl.col("y") - pl.lit(noise) * scale - offset
    )


def build_panel(scale):
    """Return 90 days of 60 stores, whose sizes are lognormal and grow with their `rank`."""
    rng, rank = np.random.default_rng(0), pl.col("rank")
    stores = pl.DataFrame(
        {
            "rank": range(60),
            "region": ["east", "north", "south", "west"] * 15,
            "format": rng.choice(["mall", "street", "outlet"], 60),
            "p": np.sort(rng.lognormal(5, 1, 60)),
        }
    )
    frame = stores.join(pl.DataFrame({"t": range(90)}), how="cross")
    noise = pl.lit(pl.Series(rng.normal(0, 0.08, frame.height)))
    return frame.with_columns(
        store=pl.format("s{}", rank),
        day=to_date(0) + pl.duration(days=DAY),
        y=pl.col("p") * (1 + noise * scale),
    ).drop("rank")

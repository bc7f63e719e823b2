"""The size of a year of saved states, and the time to answer from them instead of the rows."""

import datetime as dt
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import polars as pl

import polars_regmetrics as prm
from benchmarks.reporting import build_parser, emit_table
from benchmarks.timing import assert_columns_close, measure_call, measure_implementations

DAY_COUNT = 365
ROLES = {"actual": "y", "predicted": ["a", "b"]}


def generate_day(index, row_count):
    rng = np.random.default_rng(index)
    y = rng.gamma(20, 5, row_count)
    predictions = {name: y + rng.normal(0, 8, row_count) for name in ROLES["predicted"]}
    frame = pl.DataFrame({"group": rng.integers(0, 100, row_count), "y": y, **predictions})
    return frame.with_columns(day=dt.date(2026, 1, 1) + dt.timedelta(index))


def main():
    options = build_parser(__doc__).parse_args()
    with TemporaryDirectory() as directory:
        rows, states, save_seconds = Path(directory, "rows"), Path(directory, "states"), []
        rows.mkdir(), states.mkdir()
        for index in range(DAY_COUNT):
            frame, name = generate_day(index, int(1e6 * options.size_factor)), f"{index}.parquet"
            frame.write_parquet(rows / name)
            save_day = partial(prm.audit(frame, **ROLES).save_state, states / name, by="group")
            save_seconds.append(measure_call(save_day)[0])
        times, results = measure_implementations(
            {
                "states": lambda: prm.load_state(states).over_time("1mo"),
                "rows": lambda: prm.audit(rows, **ROLES).over_time("1mo"),
            }
        )
        columns = results["rows"].columns[3:]
        assert_columns_close(results["states"], results["rows"], columns, tolerance=1e-9)
        sizes = [
            sum(path.stat().st_size for path in each.iterdir()) / 1e6 for each in (states, rows)
        ]
    figures = [
        ("Size, MB", *sizes, sizes[1] / sizes[0]),
        ("`over_time`, ms", times["states"], times["rows"], times["rows"] / times["states"]),
        ("Saving one day from memory, ms", 1000 * float(np.median(save_seconds)), None, None),
    ]
    table = pl.DataFrame(figures, ["figure", "states", "rows", "×"], orient="row")
    emit_table("states", table, write=options.write)


if __name__ == "__main__":
    main()

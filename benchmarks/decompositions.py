"""The speed of the methods that explain errors, against peers and hand-written queries."""

from functools import partial

import duckdb
import numpy as np
import polars as pl
from model_diagnostics import calibration, scoring

import polars_regmetrics as prm
from benchmarks import handwritten
from benchmarks.datasets import AUDIT_SEGMENT_COLUMNS, generate_audit_frame
from benchmarks.reporting import build_parser, emit_table, is_selected
from benchmarks.timing import assert_columns_close, measure_implementations

PARTS = ["score", "miscalibration", "discrimination", "uncertainty"]
SEGMENT_COLUMNS = ["a", "b", "c", "d"]


def generate_rows(row_count, seed=0):
    rng = np.random.default_rng(seed)
    p = rng.lognormal(0, 0.5, row_count)
    return pl.DataFrame(
        {
            "y": p * rng.gamma(4, 0.26, row_count),
            "p": p,
            "q": p * rng.lognormal(0, 0.1, row_count),
            "w": rng.uniform(0.1, 1, row_count),
            "period": rng.integers(0, 2, row_count),
            "g": rng.integers(0, 100, row_count),
            **{name: rng.integers(0, 10, row_count) for name in SEGMENT_COLUMNS},
        }
    )


def check_against_peer():
    """Assert that each score's parts equal model-diagnostics', with weights and ties."""
    frame = generate_rows(3000).with_columns(pl.col("p").round(1) + 0.1, pl.col("y").round(1) + 0.1)
    functions = {
        "mse": scoring.SquaredError(),
        "poisson_deviance": scoring.PoissonDeviance(),
        "gamma_deviance": scoring.GammaDeviance(),
        "tweedie_deviance:1.5": scoring.HomogeneousExpectileScore(degree=0.5),
        "pinball:0.5": scoring.PinballLoss(0.5),
        "pinball:0.9": scoring.PinballLoss(0.9),
    }
    for name, function in functions.items():
        # It has no weighted quantiles.
        for weight in [None] if name.startswith("pinball") else [None, "w"]:
            weights = None if weight is None else frame[weight]
            expected = scoring.decompose(frame["y"], frame["p"], weights, scoring_function=function)
            actual = prm.audit(frame, actual="y", predicted="p", weight=weight).decompose_score(
                name
            )
            assert_columns_close(actual, expected, PARTS, tolerance=1e-9)


def sum_changes_by_hand(frame):
    loss = (pl.col("y") - pl.col("p")).abs()
    groups = frame.lazy().group_by("period", "g")
    return groups.agg(pl.len(), mean=loss.mean(), std=loss.std()).collect(engine="streaming")


def bootstrap_median_ape(frame):
    """Return the paired percentile interval of the difference, from 200 resamples."""
    y, rng = frame["y"].to_numpy(), np.random.default_rng(0)
    first, second = (np.abs(frame[name].to_numpy() / y - 1) for name in "pq")
    samples = (rng.integers(0, len(y), len(y)) for _ in range(200))
    return np.quantile(
        [np.median(first[i]) - np.median(second[i]) for i in samples], [0.025, 0.975]
    )


def list_cases(size_factor):
    """Yield each workload's name, its implementations and the columns in which they agree."""
    medium, large = (generate_rows(int(count * size_factor)) for count in (1e6, 1e7))
    connection = duckdb.connect()
    connection.sql("CREATE TABLE t AS FROM large")

    def build_query(sql):
        return lambda: connection.sql(sql).pl()

    def call_audit(frame, method, *arguments, predicted="p", weight=None, **options):
        audit = partial(prm.audit, frame, actual="y", predicted=predicted, weight=weight)
        return lambda: getattr(audit(), method)(*arguments, **options)

    y, p, w = medium["y"], medium["p"], medium["w"]
    for weight, weights in ((None, None), ("w", w)):
        suffix = f", {medium.height:,} rows{', weighted' * bool(weight)}"
        mse = scoring.SquaredError()
        yield (
            f"`decompose_score`{suffix}",
            call_audit(medium, "decompose_score", weight=weight),
            {"model-diagnostics": partial(scoring.decompose, y, p, weights, scoring_function=mse)},
            PARTS,
        )
        yield (
            f"`compute_calibration`{suffix}",
            call_audit(medium, "compute_calibration", weight=weight),
            {
                "model-diagnostics": partial(
                    calibration.compute_bias, y, p, p, weights, n_bins=10, bin_method="quantile"
                )
            },
            [],
        )
    for frame in (medium.head(medium.height // 10), medium):
        yield (
            f"`compare` by median_ape, {frame.height:,} rows",
            call_audit(frame, "compare", "q", predicted=["p", "q"], metric="median_ape"),
            {"NumPy bootstrap": partial(bootstrap_median_ape, frame)},
            [],
        )
    suffix = f", {large.height:,} rows"
    yield (
        f"`decompose_score`{suffix}",
        call_audit(large, "decompose_score"),
        {"Polars and SciPy": partial(handwritten.decompose_score, large)},
        PARTS,
    )
    yield (
        f"`compute_calibration`{suffix}",
        call_audit(large, "compute_calibration"),
        {
            "Polars": partial(handwritten.compute_calibration, large),
            "DuckDB": build_query(
                "SELECT avg(p) mean_predicted, avg(y) mean_actual, stddev(y), count(*) FROM "
                "(SELECT y, p, ntile(10) OVER (ORDER BY p) bin FROM t) GROUP BY bin ORDER BY bin"
            ),
        },
        ["mean_predicted", "mean_actual"],
    )
    loss = "count(*), avg(abs(y - p)), stddev(abs(y - p))"
    yield (
        f"`decompose_change`{suffix}",
        call_audit(large, "decompose_change", "period", 0, "g"),
        {
            "Polars": partial(sum_changes_by_hand, large),
            "DuckDB": build_query(f"SELECT period, g, {loss} FROM t GROUP BY ALL"),
        },
        [],
    )
    sets = ", ".join(
        f"(period, {a}, {b})" for a in SEGMENT_COLUMNS for b in SEGMENT_COLUMNS if a <= b
    )
    yield (
        f"`find_degraded_segments`, 4 columns{suffix}",
        call_audit(large, "find_degraded_segments", "period", 0, SEGMENT_COLUMNS),
        {
            "DuckDB": build_query(
                f"SELECT period, a, b, c, d, {loss} FROM t GROUP BY GROUPING SETS ({sets})"
            )
        },
        [],
    )
    yield from list_incident_cases(large.height, suffix)


def list_incident_cases(row_count, suffix):
    """Yield the search of a year in which one pair has twice the errors for the last week."""
    columns = AUDIT_SEGMENT_COLUMNS
    frame = generate_audit_frame(row_count)
    is_broken = (
        (pl.col("b") == "b1")
        & (pl.col("c") == "c2")
        & (pl.col("day") > pl.col("day").max().dt.offset_by("-1w"))
    )
    frame = frame.with_columns(pl.col("p") + (pl.col("p") - pl.col("y")) * is_broken)
    connection = duckdb.connect()
    connection.from_arrow(frame.to_arrow()).create("rows")
    sets = ", ".join(f"(day, {a}, {b})" for a in columns for b in columns if a <= b)
    query = (
        f"SELECT day, {', '.join(columns)}, count(*), sum(abs(y - p)), sum(y - p) FROM "
        f"(SELECT * REPLACE (floor((w - 0.5) / 0.15) AS w) FROM rows) "
        f"GROUP BY GROUPING SETS ({sets})"
    )

    def find_incidents():
        incidents = prm.audit(frame, actual="y", predicted="p").find_incidents(columns)
        assert incidents["segment"][0] == "b = b1 & c = c2"
        return incidents

    yield (
        f"`find_incidents`, 6 columns, 365 days{suffix}",
        find_incidents,
        {"DuckDB": lambda: connection.sql(query).pl()},
        [],
    )


def main():
    options = build_parser(__doc__, has_filters=True).parse_args()
    check_against_peer()
    rows = []
    for name, ours, references, columns in list_cases(options.size_factor):
        if is_selected(name, options.filters):
            times, results = measure_implementations({"ours": ours, **references})
            for reference in references:
                assert_columns_close(results["ours"], results[reference], columns, tolerance=1e-6)
                ratio = times[reference] / times["ours"]
                rows.append((name, times["ours"], reference, times[reference], ratio))
    table = pl.DataFrame(rows, ["workload", "ours, ms", "reference", "its ms", "×"], orient="row")
    emit_table("decompositions", table, write=options.write)


if __name__ == "__main__":
    main()

"""Seeded property tests over every built-in metric, on data with nulls, ties and groups."""

from collections import defaultdict
from functools import cache
from itertools import pairwise

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import polars_regmetrics as prm
from tests.helpers import (
    EVERY_METRIC,
    TOTAL_METRIC_NAMES,
    build_expression,
    build_sample_frame,
    for_each_weight,
    get_model,
)
from tests.metrics.references import compute_reference

ROW_COUNT = 400
for_each_seed = pytest.mark.parametrize("seed", [0, 1])


@cache
def build_random_frame(seed):
    """Return rows with nulls in every input and in the key, and weights from 0 to 3.

    Group 3 has no actuals. With an odd `seed` the values are rounded, which creates ties.
    """
    rng = np.random.default_rng(seed)
    frame = build_sample_frame(ROW_COUNT, seed, groups=4).with_columns(
        w=rng.integers(0, 4, ROW_COUNT).astype(float)
    )
    if seed % 2:
        frame = frame.select(pl.all().round())
    frame = pl.DataFrame(
        [column.scatter(rng.choice(ROW_COUNT, 30, replace=False), None) for column in frame]
    )
    return frame.with_columns(
        pl.when(pl.col("g").ne_missing(3)).then("y"),
        store=rng.integers(0, 25, ROW_COUNT),
        step=rng.integers(0, 120, ROW_COUNT),
    )


@cache
def compute_reference_table(seed, weight):
    groups = build_random_frame(seed).sort("g", nulls_last=True).partition_by("g")
    return pl.DataFrame(
        {"g": group["g"][0]}
        | {metric.name: compute_reference(group, metric, weight) for metric in EVERY_METRIC}
        for group in groups
    )


def split_randomly(frame, seed):
    """Return consecutive slices of `frame`: one empty, one of a single row, and four random."""
    offsets = np.random.default_rng(seed).choice(np.arange(2, frame.height), 3, replace=False)
    edges = [0, 0, 1, *sorted(offsets.tolist()), frame.height]
    return [frame[start:end] for start, end in pairwise(edges)]


def write_partitions(frame, seed, directory):
    for index, partition in enumerate(split_randomly(frame, seed)):
        partition.write_parquet(directory / f"{index}.parquet")
    return directory


def evaluate_expressions(frame, weight):
    values = {metric.name: build_expression(metric, weight) for metric in EVERY_METRIC}
    return frame.group_by("g").agg(**values).sort("g", nulls_last=True)


def evaluate_audit(source, weight, ci=None, **roles):
    """Return every metric by group, with intervals if `ci` is given."""
    tables = []
    by_model = defaultdict(list)
    for metric in EVERY_METRIC:
        by_model[type(get_model(metric))].append(metric)
    for metrics in by_model.values():
        model = get_model(metrics[0])
        audit = prm.audit(source, actual="y", predicted={"m": model}, weight=weight, **roles)
        table = audit.evaluate("g", metrics=metrics, ci=ci)
        tables.append(table.select("g", pl.col(pl.Float64)))
    return pl.concat([tables[0], *(table.drop("g") for table in tables[1:])], how="horizontal")


def assert_tables_close(result, expected, tolerance=1e-9):
    assert_frame_equal(result, expected, check_column_order=False, rel_tol=tolerance, abs_tol=1e-11)


@for_each_seed
@for_each_weight
def test_expressions_match_numpy(seed, weight):
    result = evaluate_expressions(build_random_frame(seed), weight)
    assert_tables_close(result, compute_reference_table(seed, weight))


@for_each_seed
@for_each_weight
@pytest.mark.parametrize("source_type", ["DataFrame", "LazyFrame", "Parquet partitions"])
@pytest.mark.parametrize("route", ["small input", "large input"])
def test_audit_matches_numpy(seed, weight, source_type, route, tmp_path, request):
    if route == "large input":
        request.getfixturevalue("large_input_routes")
    source = build_random_frame(seed)
    if source_type == "LazyFrame":
        source = source.lazy()
    elif source_type == "Parquet partitions":
        source = write_partitions(source, seed, tmp_path)
    assert_tables_close(evaluate_audit(source, weight), compute_reference_table(seed, weight))


@for_each_seed
@for_each_weight
def test_expressions_are_invariant_to_row_order_and_chunking(seed, weight):
    shuffled = build_random_frame(seed).sample(fraction=1, shuffle=True, seed=seed)
    chunked = pl.concat(split_randomly(shuffled, seed), rechunk=False)
    assert chunked.n_chunks() >= 5
    assert_tables_close(
        evaluate_expressions(chunked, weight), compute_reference_table(seed, weight)
    )


@for_each_seed
@pytest.mark.parametrize("factor", [0.1, 1e-9, 7e8])
def test_values_are_invariant_to_weight_scale_except_totals(seed, factor):
    frame = build_random_frame(seed).with_columns(pl.col("w") * factor)
    totals = pl.col(TOTAL_METRIC_NAMES)
    for table in (evaluate_expressions(frame, "w"), evaluate_audit(frame, "w")):
        assert_tables_close(table.with_columns(totals / factor), compute_reference_table(seed, "w"))


@pytest.mark.parametrize(
    ("seed", "weight", "roles"),
    [
        (0, None, {}),
        (1, "w", {}),
        (2, "w", {"cluster": "store"}),
        (3, "w", {"time": "step"}),
        (4, None, {"cluster": "store", "time": "step"}),
    ],
    ids=str,
)
def test_intervals_are_invariant_to_row_order_chunking_and_weight_scale(
    seed, weight, roles, tmp_path
):
    frame = build_random_frame(seed)
    expected = evaluate_audit(frame, weight, ci=0.9, **roles)
    assert (
        expected.filter(g=0).select("mae_lo", "r2_hi", "median_ae_lo", "wis_hi").drop_nulls().height
    )
    shuffled = frame.sample(fraction=1, shuffle=True, seed=seed)
    sources = [
        pl.concat(split_randomly(shuffled, seed), rechunk=False),
        write_partitions(shuffled, seed, tmp_path),
    ]
    for source in sources:
        assert_tables_close(evaluate_audit(source, weight, ci=0.9, **roles), expected, 1e-6)
    if weight:
        scaled = evaluate_audit(frame.with_columns(pl.col("w") * 1e-3), weight, ci=0.9, **roles)
        totals = pl.selectors.starts_with(*TOTAL_METRIC_NAMES)
        assert_tables_close(scaled.with_columns(totals / 1e-3), expected, 1e-6)


@pytest.mark.parametrize("roles", [{}, {"cluster": "store"}, {"time": "step"}], ids=str)
@pytest.mark.parametrize("metric", ["mae", "rmse", "bias", "r2", "within:2"])
def test_compare_is_invariant_to_row_order_partitioning_and_weight_scale(metric, roles, tmp_path):
    frame = build_random_frame(0)
    changed = frame.sample(fraction=1, shuffle=True, seed=0).with_columns(pl.col("w") * 7e8)
    expected, result = (
        prm.audit(source, actual="y", predicted=["p", "base"], weight="w", **roles).compare(
            "base", metric=metric, by="g"
        )
        for source in (frame, write_partitions(changed, 0, tmp_path))
    )
    assert expected["p_value"].count() >= 3
    assert_tables_close(result, expected, 1e-6)

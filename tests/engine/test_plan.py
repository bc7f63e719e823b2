"""A plan is built from a schema alone, is immutable, and gives states that merge."""

import dataclasses
from contextlib import ExitStack

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import polars_regmetrics as prm
from polars_regmetrics._core.roles import PointPrediction, Roles
from polars_regmetrics._definition.naming import resolve_metric
from polars_regmetrics._engine.execution.dataset import Dataset
from polars_regmetrics._engine.execution.scan_provider import ScanProvider
from polars_regmetrics._engine.planning.builder import SpecBuilder
from polars_regmetrics._engine.planning.grouping import group_by_keys
from polars_regmetrics._engine.planning.plan import (
    AggregateRequest,
    MergeableScan,
    OrderScan,
    WholeGroupScan,
    build_plan,
)
from polars_regmetrics._engine.planning.specs import Maximum, Sum
from polars_regmetrics._engine.source import TableSource
from polars_regmetrics._engine.state.merge import merge_tables
from tests.helpers import build_sample_frame

MODEL = PointPrediction("p")
SCHEMA = build_sample_frame().schema


def build_request(*metric_names, weight=None):
    builder = SpecBuilder(Roles("y", {"p": MODEL}, weight), SCHEMA)
    planned = [builder.plan_metric(resolve_metric(name), MODEL) for name in metric_names]
    specs = tuple(spec for metric in planned for spec in metric.specs)
    return AggregateRequest(specs, group_by_keys(group=pl.col("g")))


def compute_table(frame, request):
    return ScanProvider(Dataset(TableSource(frame)), ExitStack()).get_aggregates(request).table


def test_metrics_share_their_sums():
    plan = build_plan(build_request("mae", "mse", "rmse", "r2", "wape", "median_ae"), SCHEMA)
    assert [type(scan) for scan in plan.scans] == [MergeableScan, OrderScan]
    # |e|, e², y, y² and |y|.
    assert sum(bool(spec.term.factors) for spec in plan.scans[0].specs) == 5


@pytest.mark.parametrize(
    ("name", "scan_types"),
    [
        ("r2", [MergeableScan]),
        ("outlier_rate", [MergeableScan, MergeableScan]),
        ("d2_absolute_error", [MergeableScan, OrderScan, MergeableScan]),
        ("spearman", [MergeableScan, WholeGroupScan]),
    ],
)
def test_scan_follows_the_aggregates_that_it_reads(name, scan_types):
    assert [type(scan) for scan in build_plan(build_request(name), SCHEMA).scans] == scan_types


def test_plan_lists_only_the_columns_that_it_reads():
    plan = build_plan(build_request("mase:scale", weight="w"), SCHEMA)
    assert plan.input_columns == ["g", "y", "p", "scale", "w"]


def test_spec_key_does_not_depend_on_other_metrics():
    alone, together = build_request("rmse"), build_request("mae", "r2")
    assert {spec.key for spec in alone.specs} < {spec.key for spec in together.specs}


def test_plan_is_frozen_and_reused_after_execution():
    request = build_request("r2", "median_ae")
    plan = build_plan(request, SCHEMA)
    compute_table(build_sample_frame().with_columns(pl.col("y", "p") + 1e9 * pl.col("g")), request)
    assert build_plan(build_request("r2", "median_ae"), SCHEMA).steps is plan.steps
    for part, field in [(plan, "steps"), (plan.scans[0], "specs"), (request.specs[0], "key")]:
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(part, field, ())


@pytest.mark.parametrize("weight", [None, "w"])
def test_merged_partitions_equal_one_scan(weight):
    # Only the first partition has nulls, so the executor drops the masks of the others.
    frame = build_sample_frame(300).with_columns(p=pl.when(pl.int_range(300) > 20).then("p"))
    request = build_request("mae", "r2", "max_ae", "within:2", weight=weight)
    expected = compute_table(frame, request)
    sums, maxima = ({s.key for s in request.specs if isinstance(s, t)} for t in (Sum, Maximum))
    parts = [
        compute_table(part, request).select(expected.columns) for part in frame.iter_slices(70)
    ]
    merged = merge_tables(parts, ["group"], sums, maxima).sort("group")
    assert_frame_equal(merged, expected.select(merged.columns), rel_tol=1e-12)


def test_expressions_that_differ_only_in_a_series_value_are_distinct():
    first = pl.Series([1.0] * 1000)
    models = {"first": pl.lit(first), "second": pl.lit(first.clone().scatter(617, 1001.0))}
    audit = prm.audit(pl.DataFrame({"y": [0.0] * 1000}), actual="y", predicted=models)
    assert audit.evaluate()["mae"].to_list() == [1.0, 2.0]

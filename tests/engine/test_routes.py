"""Each execution route runs when it should, and gives what plain Polars or NumPy gives."""

import datetime as dt
import logging
import math

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from sklearn.metrics import r2_score

import polars_regmetrics as prm
from tests.helpers import build_sample_frame, match_approx

LLVM, POLARS = "Scan ran on the llvm backend.", "Scan ran on the polars backend."
RADIX, SORTING = "Order statistics ran by radix selection.", "Order statistics ran by sorting."
COMPILED = "Order statistics ran by compiled selection."

GROUP = pl.col("g")
KEY_CASES = {
    "negative": (GROUP - 4, LLVM),
    "narrow": ((GROUP * 30 - 120).cast(pl.Int8), LLVM),
    "huge": (GROUP.cast(pl.UInt64) + (2**64 - 20), LLVM),
    "offset": (GROUP - 2**62, LLVM),
    "nulls": (pl.when(GROUP > 1).then(GROUP), LLVM),
    "boolean": (pl.when(GROUP > 0).then(GROUP > 3), LLVM),
    "date": (dt.date(1969, 12, 28) + pl.duration(days=GROUP), LLVM),
    "categorical": ((9 - GROUP).cast(pl.String).cast(pl.Categorical), LLVM),
    "enum": (GROUP.cast(pl.String).cast(pl.Enum(list("9876543210"))), LLVM),
    "two": ([GROUP, (pl.col("w") * 3).cast(pl.Int32)], LLVM),
    "sparse": (GROUP * 10**15, LLVM),
    "sorted": (GROUP.sort(), LLVM),
    "all null": (pl.when(GROUP < 0).then(GROUP), LLVM),
    "text": (GROUP.cast(pl.String), LLVM),
    "float": (pl.when(GROUP > 0).then(GROUP / 3).otherwise(math.nan), POLARS),
}


@pytest.mark.parametrize("name", KEY_CASES)
@pytest.mark.parametrize("is_lazy", [False, True])
def test_key_of_any_dtype_groups_as_polars_does(name, is_lazy, large_input_routes):
    key, route = KEY_CASES[name]
    frame = build_sample_frame(1000, groups=9).with_columns(p=pl.when(pl.col("w") > 0.6).then("p"))
    keys = [expr.alias(f"key{i}") for i, expr in enumerate(key if isinstance(key, list) else [key])]
    error = (pl.col("y") - pl.col("p")).abs()
    expected = frame.group_by(keys).agg(
        n=error.count().cast(pl.Int64),
        mae=error.mean(),
        max_ae=error.max(),
        median_ae=error.median(),
    )
    expected = expected.sort(pl.col("^key.*$"), nulls_last=True)
    audit = prm.audit(frame.lazy() if is_lazy else frame, actual="y", predicted="p")
    table = audit.evaluate(keys, metrics=["mae", "max_ae", "median_ae"])
    assert_frame_equal(table.select(expected.columns), expected, rel_tol=1e-12)
    assert large_input_routes.messages[:2] == [
        route,
        RADIX if is_lazy or name in ("float", "sorted") else COMPILED,
    ]


def test_small_input_runs_on_polars_and_sorts(caplog):
    caplog.set_level(logging.DEBUG, "polars_regmetrics")
    prm.audit(build_sample_frame(), error="p").evaluate("g", metrics=["mae", "median_ae"])
    assert caplog.messages == [POLARS, SORTING]


def test_segments_roll_up_from_one_cube(caplog):
    caplog.set_level(logging.DEBUG, "polars_regmetrics")
    frame = build_sample_frame(2000).with_columns(a=pl.col("w") > 1, b=pl.col("scale") > 2)
    table = prm.audit(frame, error="p").segments(["g", "a", "b"], depth=2, metrics="mae")
    assert "Scan rolled 6 sets up from 1 cubes." in caplog.messages
    expected = frame.filter("a", g=1)["p"].mean()
    assert table.filter(segment="g = 1 & a = true")["mae"].item() == match_approx(expected)


DISTRIBUTIONS = {
    "signed": lambda rng, size: rng.standard_t(2, size),
    "tied": lambda rng, size: rng.integers(-2, 3, size).astype(float),
    "offset": lambda rng, size: 1e9 + rng.normal(size=size),
    "tiny": lambda rng, size: rng.normal(size=size) * 1e-200,
    "wide": lambda rng, size: rng.choice([-1, 1], size) * 10 ** rng.uniform(-100, 100, size),
    "constant": lambda rng, size: np.full(size, -0.1),
}


@pytest.mark.parametrize("draw_errors", DISTRIBUTIONS.values(), ids=DISTRIBUTIONS)
@pytest.mark.parametrize(
    ("is_weighted", "route"), [(False, COMPILED), (False, RADIX), (True, RADIX)]
)
def test_selection_is_exact(draw_errors, is_weighted, route, large_input_routes):
    rng = np.random.default_rng(0)
    errors, repeats = draw_errors(rng, 2000), rng.integers(1, 4, 2000)
    frame = pl.DataFrame({"e": errors, "w": repeats * 0.1})
    levels = [0, 0.001, 0.25, 0.5, 0.9, 1]
    audit = prm.audit(
        frame.lazy() if route == RADIX else frame, error="e", weight="w" if is_weighted else None
    )
    actual = audit.evaluate(metrics=[f"error_quantile:{q}" for q in levels]).row(0)[4:]
    method = "averaged_inverted_cdf" if is_weighted else "linear"
    expected = np.quantile(errors.repeat(repeats if is_weighted else 1), levels, method=method)
    np.testing.assert_allclose(actual, expected, rtol=1e-13)
    assert large_input_routes.messages.count(route) == 1


@pytest.mark.parametrize("roles", [{}, {"weight": "w"}, {"cluster": pl.int_range(600) % 20}])
def test_groups_at_distant_offsets_keep_their_precision(roles, caplog):
    caplog.set_level(logging.DEBUG, "polars_regmetrics")
    shifted = build_sample_frame(600).with_columns(pl.col("y", "p") + GROUP * 1e9)
    restored = shifted.with_columns(pl.col("y", "p") - GROUP * 1e9)
    actual, expected = (
        frame.reg.audit(actual="y", predicted="p", **roles).evaluate("g", metrics="r2", ci=0.95)
        for frame in (shifted, restored)
    )
    assert_frame_equal(actual, expected, rel_tol=1e-7)
    assert caplog.messages == [POLARS] * 3, "Only the shifted frame needs a second scan."
    reference = [
        r2_score(part["y"], part["p"], sample_weight=part["w"] if "weight" in roles else None)
        for part in restored.sort("g").partition_by("g")
    ]
    assert actual["r2"].to_list() == match_approx(reference)


def test_role_that_needs_all_rows_is_not_evaluated_per_batch(large_input_routes):
    frame = build_sample_frame(1000)
    audit = frame.reg.audit(actual="y", predicted={"naive": pl.col("y").shift()})
    expected = frame.with_columns(pl.col("y").diff().abs()).group_by("g").mean().sort("g")["y"]
    assert audit.evaluate("g")["mae"].to_list() == match_approx(expected.to_list())
    assert large_input_routes.messages == [LLVM]


@pytest.mark.parametrize("last_error", [math.nan, math.inf, 1e9, 0.0])
@pytest.mark.parametrize("group_count", [3, 60])
def test_maximum_includes_last_batch(last_error, group_count, large_input_routes):
    keys = np.arange(3000) % group_count
    errors = np.random.default_rng(0).random(3000) * (keys + 1)
    errors[-1] = last_error
    audit = prm.audit(pl.DataFrame({"g": keys, "e": errors}), error="e")
    actual = audit.evaluate("g", metrics="max_ae")["max_ae"]
    np.testing.assert_array_equal(actual, errors.reshape(-1, group_count).max(axis=0))
    assert large_input_routes.messages == [LLVM]

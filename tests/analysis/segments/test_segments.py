import datetime as dt
import itertools
import math

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import polars_regmetrics as prm
from benchmarks.datasets import generate_wide_frame
from benchmarks.scorecard import segments as discovery
from benchmarks.scorecard.explanations import generate_claims
from polars_regmetrics._analysis.segments import unit_sums
from tests.helpers import FLIGHT_COLUMNS, build_sample_frame, build_synthetic_flights, match_approx

REFERENCE_METRICS = {
    "mae": lambda errors, weights: np.average(errors, weights=weights),
    "rmse": lambda errors, weights: np.average(errors**2, weights=weights) ** 0.5,
    "median_ae": lambda errors, weights: np.quantile(
        errors, 0.5, weights=weights, method="inverted_cdf"
    ),
}


def build_mixed_dtype_frame(seed, rows=3000):
    """Return a frame and its segment columns: each dtype, with nulls and values to escape."""
    rng = np.random.default_rng(seed)

    def sample_values(values):
        return pl.Series([values[i] for i in rng.integers(len(values), size=rows)])

    texts = ["it's", 'say "x"', "back\\slash\\", "", " pad", "%_", "a\nb", "null", "'; --", "é"]
    instants = pl.Series(rng.integers(0, 10 ** rng.integers(3, 9), rows) + 1_541_200_000) * 1000
    columns = {
        'te"xt': sample_values(texts),
        "cat": sample_values(texts).cast(pl.Categorical),
        "enum": sample_values(["z", "a"]).cast(pl.Enum(["z", "unused", "a"])),
        "*": sample_values([True, False]),
        "few floats": sample_values(
            [0.1 + 0.2, 0.3, -0.0, 0.0, 1e-320, 1 / 3, math.nan, math.inf, -math.inf]
        ),
        "on edges": pl.Series(rng.integers(-50, 50, rows) / 10).scatter(
            [0, 1], [math.nan, math.inf]
        ),
        "^f.*$": pl.Series(rng.standard_t(1, rows)).scatter([2], [math.nan]),
        "narrow": pl.Series(rng.integers(0, 70, rows) / 10, dtype=pl.Float32),
        "offset": 40.7 + rng.normal(size=rows) * 1e-7,
        "huge": pl.Series(2**64 - 1 - rng.integers(0, 99, rows).astype(np.uint64)),
        "wide": rng.integers(-(2**63), 2**63 - 1, rows),
        "byte": rng.integers(-128, 128, rows).astype(np.int8),
        "money": pl.Series(rng.integers(0, 900, rows) / 100).cast(pl.Decimal(10, 2)),
        "day": pl.Series(rng.integers(-400, 400, rows)).cast(pl.Date),
        "naive": (instants * 10**6).cast(pl.Datetime("ns")),
        "zoned": instants.cast(pl.Datetime("ms", "America/Sao_Paulo")),
        "half hour": instants.cast(pl.Datetime("ms", "Asia/Kolkata")),
        "clock": instants.cast(pl.Datetime("ms")).dt.time(),
        "span": pl.Series(rng.integers(0, 10**6, rows)).cast(pl.Duration("ms")),
        "nothing": pl.Series([None] * rows),
    }
    frame = pl.DataFrame(
        [
            pl.Series(name, column).scatter(rng.choice(rows, 40), None)
            if name != "nothing"
            else column.alias(name)
            for name, column in columns.items()
        ]
    )
    frame = frame.with_columns(e=rng.normal(size=rows), w=rng.uniform(1, 2, rows))
    return frame, list(columns)


def assert_segments_match_filters(frame, table, value_column, metric):
    assert table.height > 0
    masks = frame.select(pl.sql_expr(where).alias(str(i)) for i, where in enumerate(table["where"]))
    errors, weights = frame["e"].abs().to_numpy(), frame["w"].to_numpy()
    for row, mask in zip(table.to_dicts(), masks.fill_null(False), strict=True):
        selected = mask.to_numpy()
        expected = REFERENCE_METRICS[metric](errors[selected], weights[selected])
        assert [row["n"], row[value_column]] == match_approx([mask.sum(), expected]), row["where"]


@pytest.mark.parametrize("seed", range(4))
def test_segments_where_selects_exactly_segment_rows(seed):
    frame, columns = build_mixed_dtype_frame(seed)
    audit = (frame.lazy() if seed % 2 else frame).reg.audit(error="e", weight="w")
    table = audit.segments(columns, metrics="mae")
    assert table.group_by("columns").agg(pl.col("n").sum())["n"].to_list() == [3000] * len(columns)
    assert table["segment"].is_unique().all()
    assert_segments_match_filters(frame, table, "mae", "mae")
    pairs = audit.segments(columns[seed::5], depth=3, metrics="median_ae")
    assert_segments_match_filters(frame, pairs.sample(60, seed=0), "median_ae", "median_ae")


@pytest.mark.parametrize("seed", range(3))
def test_worst_segments_where_selects_exactly_segment_rows(seed):
    frame, columns = build_mixed_dtype_frame(seed)
    tested_count = 0
    for index, name in enumerate(columns[:-1]):
        rank = pl.nth(index).to_physical().rank("dense")
        is_injected = (rank > rank.max() * 0.6).fill_null(True)
        # The search reports only segments that hold under half of the rows.
        if frame.select(is_injected.mean()).item() >= 0.49:
            continue
        injected_frame = frame.with_columns(pl.col("e") * (1 + 4 * is_injected))
        audit = injected_frame.reg.audit(error="e", weight="w", independent=True)
        table = audit.worst_segments([name, columns[index - 3]], metric="rmse")
        assert name in table["columns"][0]
        assert_segments_match_filters(injected_frame, table, "value", "rmse")
        tested_count += 1
    assert tested_count >= 15


@pytest.fixture(scope="module", params=["synthetic", "real"])
def flight_rows(request):
    if request.param == "real":
        return request.getfixturevalue("flights")
    return build_synthetic_flights()


@pytest.mark.parametrize("roles", [{}, {"independent": True}, {"cluster": "tailnum"}], ids=str)
def test_segments_intervals_match_evaluate(roles):
    audit = build_synthetic_flights().reg.audit(actual="actual", predicted="gbm", **roles)
    expected = audit.evaluate("origin", ci=0.9).drop("origin", "predicted")
    result = audit.segments("origin", ci=0.9).select(expected.columns)
    np.testing.assert_allclose(result.to_numpy(), expected.to_numpy(), rtol=1e-7, equal_nan=False)


def test_numeric_bins_have_round_edges_and_isolate_far_tail(flight_rows):
    audit = flight_rows.reg.audit(actual="actual", predicted="gbm")
    table = audit.segments(["dep_delay", "origin"])
    assert table.filter(pl.col("segment").str.contains(">= [3-5].0$"))["mae"].item() > 60
    assert "origin = EWR" in table["segment"]


def test_default_columns_exclude_and_log_unsuitable_columns(caplog):
    frame = build_sample_frame(500).select(
        "y", "p", "g",
        row_id=pl.int_range(500),
        uuid=pl.int_range(500).hash().cast(pl.String),
        tags=pl.concat_list("g"),
    )  # fmt: skip
    assert frame.reg.audit(actual="y", predicted="p").segments()["columns"].unique().to_list() == [
        ["g"]
    ]
    for part in (
        '"row_id" (an identifier)',
        '"uuid" (an identifier or free text',
        '"tags" (a nested',
    ):
        assert part in caplog.text


def test_oversized_search_error_reports_candidate_count():
    rng = np.random.default_rng(0)
    frame = pl.DataFrame({f"c{i}": rng.integers(0, 5, 200) for i in range(60)}).with_columns(e=1.0)
    with pytest.raises(
        prm.InputError, match=r"depth 4 make about 309,\d+,\d+ candidate .* Lower depth"
    ):
        frame.reg.audit(error="e").worst_segments(depth=4)
    assert frame.reg.audit(error="e").worst_segments(depth=2).is_empty()


def test_worst_segments_controls_false_positive_rate():
    assert (
        np.mean(
            [
                discovery.find_in_noise(name, seed)
                for name in discovery.NULL_SCENARIOS
                for seed in range(3)
            ]
        )
        <= 0.1
    )


@pytest.mark.parametrize("backend", ["polars", "llvm"])
@pytest.mark.parametrize("roles", [{}, {"cluster": "g"}], ids=["time", "cluster"])
def test_search_loads_unit_sums_in_chunks(backend, roles, monkeypatch):
    monkeypatch.setenv("REGMETRICS_BACKEND", backend)
    audit = prm.audit(generate_wide_frame(column_count=4), actual="y", predicted="p", **roles)
    expected = audit.worst_segments(pl.selectors.starts_with("x"))
    monkeypatch.setattr(unit_sums, "_MAX_LOADED_CELLS", 1)
    assert_frame_equal(audit.worst_segments(pl.selectors.starts_with("x")), expected)
    assert expected["segment"].to_list() == ["x0 >= 1"]


def test_streamed_categoricals_keep_their_labels(tmp_path, large_input_routes):
    frame = build_sample_frame(3000, groups=9).with_columns(pl.col("g").cast(pl.String))
    expected = prm.audit(frame, error="p").segments("g")
    for index, part in enumerate(frame.sort("g", descending=True).iter_slices(1000)):
        part.cast({"g": pl.Categorical("streamed")}).write_parquet(tmp_path / f"{index}.parquet")
    assert_frame_equal(prm.audit(tmp_path, error="p").segments("g"), expected)


def test_worst_segments_returns_injected_segment_once():
    pairs = np.array(
        [discovery.measure_recovery(discovery.sample_pair_condition, seed) for seed in range(5)]
    )
    ranges = np.array(
        [discovery.measure_recovery(discovery.sample_range_condition, seed) for seed in range(5)]
    )
    assert (pairs[:, 0] == 1).all()
    assert (ranges[:, 0] >= 0.8).all()
    assert max(pairs[:, 1].mean(), ranges[:, 1].mean()) <= 1


def test_worst_segments_values_match_direct_computation():
    frame = pl.DataFrame(
        {"g": np.arange(1000) % 10, "e": np.random.default_rng(0).normal(size=1000)}
    )
    frame = frame.with_columns(base="e", e=pl.col("e") * (1 + 4 * (pl.col("g") == 3)))
    size = frame["e"].abs()
    inside, rest = size.filter(frame["g"] == 3).mean(), size.filter(frame["g"] != 3).mean()
    audit = frame.reg.audit(error=["e", "base"])
    for baseline, reference, expected_level in [
        (None, rest, size.mean()),
        ("base", inside / 5, inside / 5),
    ]:
        row = audit.worst_segments("g", baseline=baseline).row(0, named=True)
        result = [row[name] for name in ("n", "value", "reference_value", "diff", "impact")]
        assert result == match_approx(
            [100, inside, reference, inside - reference, (inside - expected_level) / 10]
        )
        assert 0 < row["diff_lo"] < row["diff"] < row["diff_hi"]


def test_segment_of_one_cluster_or_day_is_not_significant():
    frame = pl.DataFrame(
        {"g": np.arange(3000) % 30, "e": np.random.default_rng(0).normal(size=3000)}
    )
    frame = frame.with_columns(
        pl.col("e") * (1 + (pl.col("g") == 3)), day=dt.date(2024, 1, 1) + pl.duration(days="g")
    )
    result = [
        frame.reg.audit(error="e", **roles).worst_segments("g").height
        for roles in ({"independent": True}, {"cluster": "g"}, {})
    ]
    assert result == [1, 0, 0]


def test_worst_segments_raises_input_error_on_nan_metric():
    with pytest.raises(prm.InputError, match="not a finite number"):
        build_sample_frame().with_columns(p=math.nan).reg.audit(error="p").worst_segments("g")


@pytest.mark.parametrize("rows", [0, 1, 5])
def test_worst_segments_is_empty_for_small_inputs(rows):
    audit = build_sample_frame(rows).reg.audit(actual="y", predicted="p")
    assert audit.worst_segments(["g", "w"]).is_empty()
    assert audit.segments(["g", "w"], ci=0.95)["n"].sum() == 2 * rows


def test_worst_segments_finds_tail_and_range_without_duplicates(flight_rows):
    audit = flight_rows.reg.audit(actual="actual", predicted=["gbm_mae", "ridge"])
    delay, distance = flight_rows["dep_delay"], flight_rows["distance"]

    def build_masks(table):
        conditions = table.filter(predicted="gbm_mae")["where"]
        return [
            flight_rows.select(pl.sql_expr(condition)).to_series().fill_null(False)
            for condition in conditions
        ]

    def is_delay_tail(mask):
        return delay.filter(mask).min() >= 150 and (mask | (delay < 400)).all()

    def is_long_distance(mask):
        return mask.filter(distance > 2000).all() and distance.filter(mask).min() > 900

    masks = build_masks(audit.worst_segments(FLIGHT_COLUMNS))
    assert any(map(is_delay_tail, masks[:5]))
    assert any(map(is_long_distance, masks[:5]))
    assert all((a & b).sum() / (a | b).sum() <= 0.55 for a, b in itertools.combinations(masks, 2))
    assert is_delay_tail(build_masks(audit.worst_segments(FLIGHT_COLUMNS, baseline="ridge"))[0])


@pytest.mark.parametrize("size", [300, 40_000])
def test_categorical_with_named_categories_matches_string_column(size):
    text = build_sample_frame(size, groups=size // 20).with_columns(pl.col("g").cast(pl.String))
    categorical = text.cast({"g": pl.Categorical("stores")})
    categorical_audit, text_audit = (
        frame.reg.audit(actual="y", predicted="p") for frame in (categorical, text)
    )
    assert_frame_equal(categorical_audit.segments("g"), text_audit.segments("g"))
    assert_frame_equal(
        categorical_audit.evaluate("g").cast({"g": pl.String}), text_audit.evaluate("g")
    )


@pytest.mark.parametrize("weight", [None, "age"])
def test_degraded_segments_take_a_ratio_of_totals(weight):
    claims = generate_claims(0).with_columns(is_late=pl.row_index() % 3 == 0)
    claims = claims.with_columns(
        pl.col("y") * (1 + (pl.col("is_late") & (pl.col("region") == "6")))
    )
    audit = prm.audit(claims, actual="y", predicted="p", weight=weight)
    table = audit.find_degraded_segments("is_late", False, "region", metric="actual_to_expected")
    assert table["segment"].to_list() == ["region = 6"]

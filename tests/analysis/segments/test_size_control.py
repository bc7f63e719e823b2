"""`control_for="predicted"` with weights, and with segments that fill their strata."""

import numpy as np
import polars as pl
import pytest

import polars_regmetrics as prm
from tests.helpers import match_approx

ERROR_SCALES = {
    "proportional": lambda size: size,
    "homoscedastic": np.ones_like,
    "constant plus proportional": lambda size: size + 3,
    "constant, then proportional": lambda size: np.maximum(size, 3),
}


def generate_rates(seed, exposure_ratio, *, is_discrete=False, claim_factor=1.0, base_rate=0.08):
    """Return claim rates. Young drivers have `claim_factor` times the predicted claims."""
    rng, row_count = np.random.default_rng(seed), 20_000
    young, area = rng.random(row_count) < 0.2, rng.integers(5, size=row_count)
    rate = base_rate * np.exp(0.2 * area + 0.3 * young + rng.normal(0, 0.3, row_count))
    exposure = np.where(young, exposure_ratio, 1.0)
    exposure *= 1 if is_discrete else rng.uniform(0.1, 1, row_count)
    claims = rng.poisson(rate * exposure * np.where(young, claim_factor, 1))
    features = {"young": young, "area": area.astype(str)}
    return pl.DataFrame(features | {"y": claims / exposure, "p": rate, "w": exposure})


def generate_prices(
    seed, spread, *, bad_area=0, bad_error=0.21, step=0.18, compute_scale=lambda size: size
):
    """Return 12 areas whose log prices are `step` apart, with an SD of `spread` within each."""
    rng, row_count = np.random.default_rng(seed), 6000
    area = rng.integers(12, size=row_count)
    size = np.exp(step * area + rng.normal(0, spread, row_count))
    errors = rng.normal(0, compute_scale(size) * np.where(area == bad_area, bad_error, 0.08))
    features = {"area": area.astype(str), "rooms": rng.integers(1, 6, row_count)}
    return pl.DataFrame(features | {"y": size + errors, "p": size})


def create_audit(frame):
    return prm.audit(frame, actual="y", predicted="p", weight="w" if "w" in frame else None)


def find_segments(frame, metric=None):
    return create_audit(frame).worst_segments(metric=metric, control_for="predicted")


def get_first_segment(frame, metric=None):
    return find_segments(frame, metric)["segment"].first()


@pytest.mark.parametrize("metric", [None, "poisson_deviance"])
@pytest.mark.parametrize("is_discrete", [False, True])
def test_low_exposure_is_no_finding(metric, is_discrete):
    frames = (generate_rates(seed, 0.35, is_discrete=is_discrete) for seed in range(4))
    assert [get_first_segment(frame, metric) for frame in frames] == [None] * 4


def test_report_controls_for_exposure():
    report = create_audit(generate_rates(0, 0.35)).report(["young", "area"])
    assert report.tables["worst_segments"].is_empty()


@pytest.mark.parametrize("exposure_ratio", [0.35, 1.0])
def test_bad_segment_is_found_despite_exposure(exposure_ratio):
    assert get_first_segment(generate_rates(0, exposure_ratio, claim_factor=2)) == "young = true"


def test_bias_is_found_in_segment_with_unique_exposure():
    frame = generate_rates(0, 0.35, is_discrete=True, claim_factor=2)
    assert get_first_segment(frame, "bias") == "young = true"


def test_constant_weight_equals_no_weight():
    frame = generate_prices(0, 0.3)
    names = ["value", "reference_value", "diff", "diff_lo", "diff_hi", "impact", "q_value"]
    expected, actual = (find_segments(f)[names].row(0) for f in (frame, frame.with_columns(w=2.0)))
    assert list(actual) == match_approx(list(expected))


@pytest.mark.parametrize(
    ("weight", "bad_error", "metric"),
    [(2.0, 0.12, "mae"), (0.5, 0.21, "mae"), (2.0, 0.21, "median_ae"), (0.5, 0.21, "median_ae")],
)
def test_bad_segment_with_unique_weight_is_found(weight, bad_error, metric):
    frame = generate_prices(0, 0.3, bad_error=bad_error)
    frame = frame.with_columns(w=pl.when(area="0").then(weight).otherwise(1.0))
    assert get_first_segment(frame, metric) == "area = 0"


def test_rows_with_zero_or_null_weight_are_ignored():
    index = pl.int_range(pl.len())
    frame = generate_prices(0, 0.05).with_columns(w=pl.when(index % 7 > 0).then(index % 4))
    assert get_first_segment(frame) == "area = 0"


@pytest.mark.parametrize("spread", [0.0, 0.05, 0.07])
@pytest.mark.parametrize("bad_area", [0, 5, 11])
def test_segment_that_fills_its_strata_ranks_first(spread, bad_area):
    frames = (generate_prices(seed, spread, bad_area=bad_area) for seed in range(3))
    assert [get_first_segment(frame) for frame in frames] == [f"area = {bad_area}"] * 3


@pytest.mark.parametrize(("metric", "unit_error"), [("mae", (2 / np.pi) ** 0.5), ("rmse", 1.0)])
def test_reference_without_other_rows_follows_size_trend(metric, unit_error):
    frame = generate_prices(0, 0.0)
    row = find_segments(frame, metric).row(0, named=True)
    expected = create_audit(frame.filter(area="0")).evaluate(metrics=metric)[metric].item()
    assert row["value"] == match_approx(expected)
    assert row["reference_value"] == pytest.approx(0.08 * unit_error, rel=0.15)
    assert 0 < row["diff_lo"] < row["diff"] < row["diff_hi"]


@pytest.mark.parametrize("shape", ERROR_SCALES)
@pytest.mark.parametrize("metric", ["mae", "mse"])
def test_smooth_growth_is_no_finding(shape, metric):
    options = {"bad_area": -1, "step": 0.5, "compute_scale": ERROR_SCALES[shape]}
    frames = (generate_prices(seed, 0.05, **options) for seed in range(3))
    assert [get_first_segment(frame, metric) for frame in frames] == [None] * 3


def test_poisson_growth_is_no_finding():
    frame = generate_prices(0, 0.05, step=0.5).with_columns(pl.col("p") / 10)
    frame = frame.with_columns(y=np.random.default_rng(0).poisson(frame["p"].to_numpy()))
    assert find_segments(frame).is_empty()


def test_excess_that_other_rows_of_equal_size_share_is_no_finding():
    options = {"bad_area": -1, "compute_scale": lambda size: size * np.where(size < 1.1, 2.6, 1)}
    frames = (generate_prices(seed, 0.3, **options) for seed in range(4))
    assert [get_first_segment(frame) for frame in frames] == [None] * 4

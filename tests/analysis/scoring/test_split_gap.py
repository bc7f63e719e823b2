"""The test of a group against its reference, in `split_gap` and `decompose_change`."""

import numpy as np
import polars as pl
import pytest
from scipy import stats

import polars_regmetrics as prm
from tests.helpers import match_approx


def generate_mix_shift(seed, group_count, row_count, degrees=1000, factor=1.0):
    """Return two splits with opposite group shares. `factor` scales group 2's later errors."""
    rng = np.random.default_rng(seed)
    shares = np.exp(np.linspace(-1, 1, group_count))
    groups = rng.choice(group_count, 2 * row_count, p=shares / shares.sum())
    splits = np.repeat([0, 1], row_count)
    groups = np.where(splits, groups, group_count - 1 - groups)
    scales = np.exp(2 * groups / group_count) * np.where(splits & (groups == 2), factor, 1)
    errors = scales * rng.standard_t(degrees, len(groups))
    return pl.DataFrame({"s": splits, "g": groups, "e": errors, "c": np.arange(len(groups)) % 30})


@pytest.mark.parametrize(
    ("group_count", "degrees", "metric", "cluster"),
    [(200, 1000, "mae", None), (40, 5, "rmse", None), (40, 5, "rmse", "c")],
)
def test_mix_shift_rarely_gives_significant_rate_effect(group_count, degrees, metric, cluster):
    run_count, rejection_count = 50, 0
    for seed in range(run_count):
        frame = generate_mix_shift(seed, group_count, 5000, degrees)
        audit = prm.audit(frame, error="e", cluster=cluster)
        rejection_count += (
            audit.decompose_change("s", 0, "g", metric=metric)["q_value"] < 0.05
        ).any()
    assert rejection_count <= 0.08 * run_count


def test_deterioration_during_mix_shift_is_significant():
    audits = (prm.audit(generate_mix_shift(s, 10, 5000, factor=1.5), error="e") for s in range(20))
    assert (
        sum(a.decompose_change("s", 0, "g", metric="mae")["q_value"][2] < 0.05 for a in audits)
        >= 18
    )


@pytest.mark.parametrize(("scale", "equal_var"), [(0.5, True), (2, False)])
def test_interval_and_q_value_match_wider_of_pooled_and_welch_test(scale, equal_var):
    rng = np.random.default_rng(0)
    reference, current = rng.exponential(1, 200), rng.exponential(scale, 15)
    frame = pl.DataFrame({"e": np.r_[reference, current], "s": [0] * 200 + [1] * 15})
    table = prm.audit(frame, error="e").split_gap("s", reference=0, metric="mae")
    expected = stats.ttest_ind(current, reference, equal_var=equal_var)
    assert list(table["diff_lo", "diff_hi", "q_value"].row(0)) == match_approx(
        [*expected.confidence_interval(), expected.pvalue], 1e-7
    )


@pytest.mark.parametrize("metric", ["mae", "rmse"])
@pytest.mark.parametrize("roles", [{}, {"cluster": "c"}, {"time": "c"}])
@pytest.mark.parametrize("is_constant", [False, True])
def test_change_from_zero_error_is_significant(metric, roles, is_constant):
    index = np.arange(10_000)
    splits, groups, errors = index // 5000, index % 2, np.random.default_rng(0).normal(size=10_000)
    errors = (np.sign(errors) if is_constant else errors) * (splits | groups)
    frame = pl.DataFrame({"s": splits, "g": groups, "e": errors, "c": index // 2 % 50})
    table = prm.audit(frame, error="e", **roles).decompose_change("s", 0, "g", metric=metric)
    row = table.row(0, named=True)
    assert row["reference_value"] == 0
    assert row["q_value"] < 0.01
    assert 0 < row["rate_effect_lo"] < row["rate_effect"] < row["rate_effect_hi"]


@pytest.mark.parametrize("errors", [[0.1 + 0.2] * 50 + [0.3] * 50, [0] * 98 + [0, 1]])
def test_constant_reference_needs_evidence_for_verdict(errors):
    frame = pl.DataFrame({"e": errors, "s": [0] * 50 + [1] * 50})
    table = prm.audit(frame, error="e").split_gap("s", reference=0, metric="mae")
    assert table["verdict"].to_list() == ["unclear"]

import numpy as np
import pytest
from scipy import fft, stats

from benchmarks.datasets import sample_ar1
from polars_regmetrics._inference import level_changes, time_noise


@pytest.mark.parametrize("length", [2, 7, 60])
def test_transform_matches_scipy(length):
    values = np.random.default_rng(0).normal(size=(3, length))
    np.testing.assert_allclose(time_noise.transform_series(values), fft.dct(values, norm="ortho"))


@pytest.mark.parametrize("rho", [0, 0.3, 0.6])
@pytest.mark.parametrize("has_step", [False, True])
def test_interval_of_ar1_contrast_has_nominal_coverage(rho, has_step):
    noise, is_late = sample_ar1(np.random.default_rng(0), (2000, 60), rho), np.arange(60) >= 40
    coefficients = np.where(is_late, 1 / 20, -1 / 40) if has_step else np.full(60, 1 / 60)
    effects = 1.0 * is_late[None] if has_step else None
    variance, degrees = time_noise.estimate_contrast_variance(
        noise + 100 * is_late * has_step, coefficients, effects
    )
    is_covered = abs(noise @ coefficients) <= stats.t.ppf(0.975, degrees) * np.sqrt(variance)
    assert 0.92 <= is_covered.mean() <= 0.98


def test_p_value_of_level_change_is_valid_under_independent_noise():
    noise = np.random.default_rng(0).normal(size=(300, 40))
    p_values = np.array([level_changes.find_level_change(row, 0, 0.05)[1] for row in noise])
    assert 0 < (p_values <= 0.1).mean() <= 0.1

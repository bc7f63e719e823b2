"""The metric that `diagnose` recommends for actuals from a known distribution."""

import numpy as np
import polars as pl
import pytest

import polars_regmetrics as prm

ROW_COUNT = 5000
SIZE = np.random.default_rng(1).lognormal(0, 0.5, ROW_COUNT)
EXPOSURE = np.random.default_rng(2).uniform(0.1, 1, ROW_COUNT)
LEVEL = np.random.default_rng(3).uniform(50, 150, ROW_COUNT)
CONSTANT = np.ones(ROW_COUNT)
TWEEDIE = "tweedie_deviance:1.5"


def diagnose_sample(draw_actuals, predicted, weight=None):
    actual = draw_actuals(np.random.default_rng(0), predicted)
    frame = pl.DataFrame({"y": actual, "p": predicted, "w": CONSTANT if weight is None else weight})
    audit = prm.audit(frame, actual="y", predicted="p", weight=None if weight is None else "w")
    row = audit.diagnose().row(0, named=True)
    return row["recommended"], row["reasons"][-1]


@pytest.mark.parametrize(
    ("draw_actuals", "expected"),
    [
        (lambda rng, p: rng.gamma(1, p), "gamma_deviance"),
        (lambda rng, p: rng.gamma(2, p / 2), "gamma_deviance"),
        (lambda rng, p: np.ceil(rng.gamma(2, p / 2)), "gamma_deviance"),
        (lambda rng, p: rng.gamma(2, p / 1.8).round() * (rng.random(ROW_COUNT) < 0.9), TWEEDIE),
        (lambda rng, p: (p * rng.lognormal(0, 0.1, ROW_COUNT)).round(), "mape"),
    ],
)
def test_large_multiplicative_errors_get_consistent_score_for_mean(draw_actuals, expected):
    recommended, reason = diagnose_sample(draw_actuals, 1000 * SIZE)
    assert recommended == expected
    assert "multiplicative" in reason


@pytest.mark.parametrize(
    ("draw_actuals", "predicted"),
    [
        (lambda rng, p: rng.normal(p, 15 * p**0.6).round(-3), 3e5 * SIZE),
        (lambda rng, p: rng.normal(p, 15 * p**0.6).round(), 3e5 * SIZE),
        (lambda rng, p: rng.normal(p, 2 * p**0.6).round(-3), 3e5 * SIZE),
        (lambda rng, p: rng.normal(p, 10).round(), LEVEL),
        (lambda rng, p: rng.normal(p, 10).round(), 100 * CONSTANT),
        (lambda rng, p: rng.normal(p, 4.4).round().clip(0), LEVEL / 5),
    ],
    ids=["rounded prices", "prices", "accurate prices", "scores", "constant model", "temperatures"],
)
def test_integer_measurements_are_not_counts(draw_actuals, predicted):
    recommended, reason = diagnose_sample(draw_actuals, predicted)
    assert recommended != "poisson_deviance"
    assert "counts" not in reason


@pytest.mark.parametrize(
    ("draw_actuals", "predicted", "weight"),
    [
        (lambda rng, p: rng.poisson(p), 0.1 * SIZE, None),
        (lambda rng, p: rng.poisson(p), 200 * SIZE, None),
        (lambda rng, p: rng.poisson(p), 8 * CONSTANT, None),
        (lambda rng, p: rng.poisson(rng.gamma(2, p / 2)), 5 * SIZE, None),
        (lambda rng, p: rng.poisson(rng.gamma(2, p / 2)), 20 * SIZE, None),
        (lambda rng, p: rng.poisson(rng.gamma(p / 9, 9)), 200 * SIZE, None),
        (lambda rng, p: rng.poisson(p), SIZE, EXPOSURE),
        (lambda rng, p: rng.poisson(p * EXPOSURE) / EXPOSURE, 0.1 * SIZE, EXPOSURE),
        (lambda rng, p: (rng.poisson(p * EXPOSURE) / EXPOSURE).round(3), 2 * SIZE, EXPOSURE),
        (lambda rng, p: rng.poisson(p / 2) * 2, SIZE, CONSTANT / 2),
    ],
)
def test_counts_and_frequencies_get_poisson_deviance(draw_actuals, predicted, weight):
    assert diagnose_sample(draw_actuals, predicted, weight)[0] == "poisson_deviance"


@pytest.mark.parametrize(
    ("draw_totals", "predicted"),
    [
        (lambda rng, mean: rng.gamma(2 * rng.poisson(mean / 1000), 500), 100 * SIZE),
        (lambda rng, mean: rng.gamma(2 * rng.poisson(mean / 1000), 500).round(), 100 * SIZE),
        (lambda rng, mean: rng.poisson(4 * mean) * (rng.random(ROW_COUNT) < 0.25), 2 * SIZE),
    ],
)
def test_zero_inflated_totals_per_exposure_get_tweedie_deviance(draw_totals, predicted):
    recommended, reason = diagnose_sample(
        lambda rng, p: draw_totals(rng, p * EXPOSURE) / EXPOSURE, predicted, EXPOSURE
    )
    assert recommended == TWEEDIE
    assert "zero-inflated" in reason

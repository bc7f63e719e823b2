import math

import numpy as np
import polars as pl
import pytest

import polars_regmetrics as prm
from tests.helpers import (
    EVERY_METRIC,
    build_sample_frame,
    compute_score,
    get_base_name,
    match_approx,
)

SIGNED_LOSS_NAMES = ("bias", "mbe", "mpe")
ERROR_LOSS_NAMES = (
    *("mae", "mse", "bias", "mbe", "huber", "pseudo_huber", "log_cosh", "pinball", "expectile"),
    *("asymmetric_mae", "epsilon_insensitive", "linex", "mase", "msse"),
)
ACTUAL_LOSS_NAMES = (
    *("mape", "maape", "mpe", "smape", "msle"),
    *("tweedie_deviance", "poisson_deviance", "gamma_deviance"),
)
LOSSES = [
    metric
    for metric in EVERY_METRIC
    if get_base_name(metric) in ERROR_LOSS_NAMES + ACTUAL_LOSS_NAMES
]
for_each_loss = pytest.mark.parametrize("metric", LOSSES, ids=lambda metric: metric.name)
SCORER = prm.reg("p").against("y")


@for_each_loss
def test_metric_equals_mean_loss(metric):
    assert build_sample_frame().select(SCORER.loss(metric).mean()).item() == match_approx(
        compute_score(build_sample_frame(), metric)
    )


@for_each_loss
def test_gradient_matches_finite_differences(metric):
    above, below = (prm.reg(pl.col("p") + h).against("y").loss(metric) for h in (1e-5, -1e-5))
    result = build_sample_frame().select(
        gradient=SCORER.gradient(metric), expected=(above - below) / 2e-5
    )
    np.testing.assert_allclose(result["gradient"], result["expected"], rtol=1e-5, atol=1e-7)
    if get_base_name(metric) in ERROR_LOSS_NAMES:
        error_gradient = (
            build_sample_frame()
            .select((pl.col("y") - pl.col("p")).reg.gradient(metric))
            .to_series()
        )
        np.testing.assert_allclose(error_gradient, result["gradient"], rtol=1e-6)


def test_gradient_and_loss_handle_zero_null_and_nan():
    errors = pl.DataFrame({"e": [2.0, 0.0, None, math.nan]})
    assert errors.select(prm.reg("e").gradient("mae"))["e"].to_list() == match_approx(
        [-1, 0, None, math.nan]
    )
    assert errors.select(prm.reg("e").gradient("mse"))["e"].to_list() == match_approx(
        [-4, 0, None, math.nan]
    )
    assert errors.select(prm.reg("e").loss("within:1"))["e"].to_list() == match_approx(
        [0, 1, None, math.nan]
    )


def test_loss_of_non_mean_metric_raises_input_error():
    with pytest.raises(prm.InputError, match="r2 is not the mean of a loss"):
        SCORER.loss("r2")


@for_each_loss
@pytest.mark.parametrize("weight", [None, "w"])
def test_best_constant_is_local_minimum(metric, weight):
    frame = build_sample_frame(23).with_columns(pl.col("y") ** 2 / 30)
    scorer = prm.reg("y") if weight is None else prm.reg("y").weighted(weight)
    best = frame.select(scorer.best_constant(metric)).item()

    def compute_loss(constant):
        constant_scorer = prm.reg(pl.col("y") * 0 + constant).against("y")
        value = frame.select(
            (constant_scorer.weighted("w") if weight else constant_scorer).metric(metric)
        ).item()
        return abs(value) if metric.name in SIGNED_LOSS_NAMES else value

    neighbors = [best + sign * step for sign in (-1, 1) for step in (1e-4, 0.01, 0.3, 2)]
    assert compute_loss(best) <= min(map(compute_loss, neighbors)) + 1e-10


def test_best_constant_is_computed_per_group():
    frame = pl.DataFrame({"g": [1] * 6 + [2, 3], "y": [10, 12, 11, 13, 12, 100, 5, None]})
    constants = {name: prm.reg("y").best_constant(name) for name in ("mae", "mse", "huber:1000")}
    table = frame.lazy().group_by("g").agg(**constants).sort("g").collect().drop("g")
    assert [list(row) for row in table.rows()] == match_approx(
        [[12, 79 / 3, 79 / 3], [5, 5, 5], [None] * 3], 1e-6
    )

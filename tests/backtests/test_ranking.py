"""`Audit.rank_models`."""

import numpy as np
import polars as pl
import pytest
from scipy import stats

import polars_regmetrics as prm
from polars_regmetrics._inference.best_set import compute_range_p_values
from tests.backtests.samples import BACKTEST, compute_window_scores, create_audit
from tests.helpers import match_approx

ERRORS = np.random.default_rng(0).normal(size=(600, 4)) * [2, 1, 1.01, 1.5]
ERRORS[:, 2] = 1.01 * ERRORS[::-1, 1]
FRAME = pl.DataFrame(ERRORS, list("abcd"))


def test_range_p_values_match_studentized_range():
    p_values, counts = np.array([0.2, 0.01, 1e-4]), np.array([3, 10, 60])
    expected = stats.studentized_range.sf(stats.norm.isf(p_values / 2) * 2**0.5, counts, np.inf)
    np.testing.assert_allclose(compute_range_p_values(p_values, counts), expected, rtol=1e-5)


@pytest.mark.parametrize(("metric", "power"), [("mae", 1), ("rmse", 2)])
def test_ordinary_table_matches_numpy(metric, power):
    table = FRAME.reg.audit(error=FRAME.columns).rank_models(metric)
    assert table["rank"].to_list() == [1, 2, 3, 4]
    assert table["predicted", "in_best_set"].rows()[2:] == [("d", False), ("a", False)]
    assert table["in_best_set"][:2].all()
    values, ranks = (
        np.mean(abs(ERRORS) ** power, 0) ** (1 / power),
        stats.rankdata(abs(ERRORS), axis=1),
    )
    expected = [values, values / stats.gmean(values), ranks.mean(0), (4 - ranks.mean(0)) / 3]
    np.testing.assert_allclose(table.sort("predicted")["value":"win_rate"], np.transpose(expected))
    skills = (
        FRAME.reg.audit(error=FRAME.columns).rank_models(metric, baseline="a").sort("predicted")
    )
    np.testing.assert_allclose(skills["relative_skill"], values / values[0])


@pytest.mark.parametrize("metric", ["r2", "within:1", "bias", "wape", "pearson"])
def test_better_model_leads_by_any_direction_of_metric(metric):
    y = np.random.default_rng(1).normal(20, 5, 600)
    frame = pl.DataFrame({"y": y, "bad": y + 3 * ERRORS[:, 0] + 2, "good": y + ERRORS[:, 1]})
    first, second = (
        frame.reg.audit(actual="y", predicted=["bad", "good"]).rank_models(metric).to_dicts()
    )
    assert (first["predicted"], second["in_best_set"]) == ("good", False)
    assert first["relative_skill"] < 1 < second["relative_skill"]
    assert first["win_rate"] > 0.7


def test_model_does_not_lead_by_skipping_hard_rows():
    size = np.where(np.arange(600) < 300, 1, 100)
    frame = pl.DataFrame({"y": 0.0, "full": ERRORS[:, 1] * size, "easy": ERRORS[:, 0]})
    frame = frame.with_columns(easy=pl.when(pl.Series(size == 1)).then("easy"))
    table = frame.reg.audit(actual="y", predicted=["easy", "full"]).rank_models("mae")
    assert table["predicted", "n_unpredicted", "in_best_set"].rows() == [
        ("full", 0, True),
        ("easy", 300, False),
    ]
    ratio = abs(ERRORS[:300, 1]).mean() / abs(ERRORS[:300, 0]).mean()
    assert table["relative_skill"][0] == match_approx(ratio**0.5)


def test_ranks_and_wins_are_over_series_in_each_group():
    rows = BACKTEST.with_columns(b=pl.col("a").shuffle(0).over("id", pl.col("ds").dt.weekday()))
    rows = rows.with_columns(b=pl.when(pl.col("id") > "s4").then("y").otherwise("b"))
    for row in create_audit(rows).rank_models(by="region").filter(predicted="a").to_dicts():
        wins = [
            np.less(*(compute_window_scores(series, model)["mase"].mean() for model in "ab"))
            for series in rows.filter(region=row["region"]).partition_by("id")
        ]
        assert [row["win_rate"], row["mean_rank"]] == match_approx(
            [np.mean(wins), 2 - np.mean(wins)]
        )


def test_single_model_ties_and_limit():
    assert FRAME.reg.audit(error="a").rank_models()["rank", "relative_skill", "in_best_set"].row(
        0
    ) == (1, 1, True)
    twins = FRAME.reg.audit(error={"x": "a", "y": "a"}).rank_models()
    assert twins["rank", "win_rate", "in_best_set"].rows() == [(1, 0.5, True)] * 2
    assert FRAME.clear().reg.audit(error=["a", "b"]).rank_models(by="c").is_empty()
    with pytest.raises(prm.InputError, match="up to 60 models, and there are 61"):
        FRAME.reg.audit(error={str(index): "a" for index in range(61)}).rank_models()

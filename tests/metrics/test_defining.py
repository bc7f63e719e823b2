"""Custom metrics, and the parsing of metric strings."""

import math

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from sklearn.linear_model import LinearRegression
from sklearn.metrics import make_scorer, mean_absolute_error
from sklearn.model_selection import cross_val_score

import polars_regmetrics as prm
from tests.helpers import build_sample_frame, compute_score, evaluate_metric, match_approx


@prm.metric(best="low", unit="target")
def custom_mae(rows):
    return rows.mean(rows.error.abs())


@prm.metric
def large_error_rate(rows, limit=3.0):
    return rows.mean(rows.error.abs() > limit)


def test_custom_metric_matches_builtin_in_every_analysis():
    frame = build_sample_frame(4000).with_columns(
        p=pl.col("p") + 4 * (pl.col("g") == 1), split=pl.col("g") > 0
    )
    audit = frame.reg.audit(actual="y", predicted=["p", "base"], weight="w")
    analyses = [
        lambda m: audit.evaluate("g", metrics={"m": m}, ci=0.9),
        lambda m: audit.compare("base", metric=m),
        lambda m: audit.split_gap("split", reference=False, metric=m),
        lambda m: audit.segments("g", metrics={"m": m}),
        lambda m: audit.worst_segments("g", metric=m),
        lambda m: audit.check("m_hi < 4", metrics={"m": m}),
        lambda m: frame.select(pl.col("p").reg.against("y").loss(m)),
        lambda m: frame.select(pl.col("p").reg.against("y").gradient(m)),
    ]
    for run_analysis in analyses:
        assert run_analysis("mae").height
        custom, builtin = (
            run_analysis(m).drop("metric", strict=False) for m in (custom_mae(), "mae")
        )
        assert_frame_equal(custom, builtin)
    assert audit.evaluate(metrics="custom_mae")["custom_mae"][0] == match_approx(
        compute_score(frame, custom_mae(), "w")
    )


def test_custom_rate_propagates_nan_and_excludes_nulls():
    frame = pl.DataFrame({"y": [9.0, 0.0, None], "p": [0.0, 0.0, 0.0]})
    assert compute_score(frame, large_error_rate()) == 0.5
    assert math.isnan(compute_score(frame.fill_null(math.nan), large_error_rate()))
    assert evaluate_metric(frame, large_error_rate(100), ci=0.95)["value_hi"].item() > 0.5


@pytest.mark.parametrize("weight", [None, "w"])
@pytest.mark.parametrize(
    ("formula", "kind", "expected"),
    [
        (lambda rows: rows.mean(pl.when(rows.error > 0).then(rows.error)), "sums", 4),
        (lambda rows: rows.sum(pl.lit(2.0)) / rows.sum(pl.lit(1)), "sums", 2),
        (lambda rows: rows.mean(rows.error * (pl.col("kind") == "b")), "sums", 2),
        (lambda rows: rows.min(rows.error), "extremes", -5),
        (lambda rows: rows.median((rows.error - rows.median(rows.error)).abs()), "two passes", 4),
        (lambda rows: rows.mean(rows.error.diff().abs()), "ranks", 5.5),
    ],
)
def test_reducers_determine_metric_kind(formula, kind, expected, weight, large_input_routes):
    metric = prm.metric(formula)()
    frame = pl.DataFrame({"y": [-5, 2, 6], "p": 0, "w": 2, "kind": ["a", "a", "b"]})
    assert (metric.kind, compute_score(frame, metric, weight)) == (kind, match_approx(expected))


def test_custom_metric_does_not_override_builtin_name():
    @prm.metric
    def mae(rows):
        return rows.max(rows.error)

    frame = pl.DataFrame({"y": [1, 5], "p": [0, 0]})
    assert (compute_score(frame, "mae"), compute_score(frame, mae())) == (3, 5)


def test_metric_works_as_scikit_learn_scorer():
    x, y = build_sample_frame().select("p").to_numpy(), build_sample_frame()["y"].to_numpy()
    scorer = make_scorer(custom_mae(), greater_is_better=False)
    expected = cross_val_score(LinearRegression(), x, y, scoring="neg_mean_absolute_error")
    np.testing.assert_allclose(cross_val_score(LinearRegression(), x, y, scoring=scorer), expected)
    assert "custom_mae" in repr(scorer)
    assert prm.metrics.mae()(y, x, y) == match_approx(mean_absolute_error(y, x, sample_weight=y))
    with pytest.raises(prm.InputError, match="equal length"):
        prm.metrics.mae()([1, 2], [1])


@pytest.mark.parametrize(
    ("text", "metric"),
    [
        ("pinball:0.9", prm.metrics.pinball(tau=0.9)),
        ("asymmetric_mae:2,1", prm.metrics.asymmetric_mae(under=2, over=1)),
        ("tail_share:power=1", prm.metrics.tail_share(fraction=0.1, power=1)),
        ("nrmse:std", prm.metrics.nrmse(by="std")),
        ("mase:2024", prm.metrics.mase(scale="2024")),
        ("interval_score:0.8,a,b", prm.metrics.interval_score(level=0.8, scale="a,b")),
    ],
)
def test_metric_string_passes_arguments(text, metric):
    frame = build_sample_frame().rename({"scale": "2024", "w": "a,b"})
    assert compute_score(frame, text) == match_approx(compute_score(frame, metric))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("rsme", 'Did you mean "rmse"'),
        ("pinball:90", "tau must be .* at most 1, not 90"),
        ("pinball:high", "tau must be"),
        ("huber:0", "delta must be .* above 0"),
        ("huber:nan", "delta must be"),
        ("quantile_ae", 'Write it as "quantile_ae:Q"'),
        ("quantile_ae:1.5", "q must be"),
        ("coverage:80", "level must be"),
        ("tweedie_deviance:0.5", "power must be"),
        ("nrmse:max", "by must be"),
        ("mae:2", "has no parameters"),
    ],
)
def test_invalid_metric_string_error_names_parameter(name, message):
    with pytest.raises(prm.InputError, match=message):
        prm.reg("p").against("y").metric(name)


@pytest.mark.parametrize(
    ("text", "hint"),
    [
        ("within_percent:10", "For 10%, pass 0.1."),
        ("within_percent:2.5", "For 2.5%, pass 0.025."),
        ("within_percent:100", "For 100%, pass 1."),
        ("within_percent:150", "not 150."),
        ("tail_share:5", "For 5%, pass 0.05."),
        ("coverage:100", "not 100."),
        *(
            (f"{name}:90", "For 90%, pass 0.9.")
            for name in (
                *("pinball", "expectile", "d2_pinball", "error_quantile", "quantile_ae"),
                *("coverage", "below_rate", "above_rate", "interval_width", "interval_score"),
            )
        ),
    ],
)
def test_percentage_argument_error_gives_valid_fraction(text, hint):
    with pytest.raises(prm.InputError) as raised:
        prm.reg("p").against("y").metric(text)
    assert str(raised.value).endswith(hint)


@pytest.mark.parametrize(
    ("name", "builtin"),
    [("mean_absolute_error", "mae"), ("root_mean_squared_error", "rmse"), ("r2_score", "r2")],
)
def test_scikit_learn_name_gives_builtin_metric(name, builtin):
    frame = build_sample_frame()
    assert compute_score(frame, name) == match_approx(compute_score(frame, builtin))


def test_absent_level_index_raises_input_error():
    @prm.metric
    def fourth_level_bias(rows):
        return rows.mean(rows.actual - rows.forecast(rows.levels[3]))

    audit = prm.audit(build_sample_frame(), actual="y", predicted=prm.quantiles({0.5: "p"}))
    with pytest.raises(prm.InputError, match="levels"):
        audit.evaluate(metrics=fourth_level_bias())


def test_definition_accepts_numpy_functions():
    @prm.metric
    def numpy_mae(rows):
        return rows.mean(np.abs(rows.error))

    assert compute_score(build_sample_frame(), numpy_mae()) == match_approx(
        mean_absolute_error(build_sample_frame()["y"], build_sample_frame()["p"])
    )


def test_filter_in_definition_error_suggests_when():
    @prm.metric
    def filtered(rows):
        return rows.mean(rows.error.filter(rows.error > 0))

    with pytest.raises(prm.InputError, match=r"pl\.when"):
        filtered()


@pytest.mark.parametrize("weight", [None, pl.lit(2.0), "ones"], ids=["none", "literal", "column"])
def test_rank_combines_with_extra_columns_and_quantiles(weight):
    @prm.metric
    def rank_gap(rows, other):
        gap = rows.rank(rows.predicted) - rows.rank(rows.column(other))
        return rows.median(gap.abs()) / rows.max(rows.rank(rows.actual))

    frame = pl.DataFrame({"y": [1, 2, 3, 4], "p": [1, 2, 3, 9], "q": [3, 2, 1, None], "ones": 1})
    scorer = prm.reg("p").against("y")
    value = (scorer if weight is None else scorer.weighted(weight)).metric(rank_gap("q"))
    # The gaps are 2, 0 and 2, and the top mid-rank of three rows is 2.5.
    assert frame.select(value).item() == pytest.approx(0.8)
    assert frame.group_by("ones").agg(value)["p"].item() == pytest.approx(0.8)

"""`decompose_change`, `find_degraded_segments` and `control_for`."""

import numpy as np
import polars as pl
import pytest
from click.testing import CliRunner

import polars_regmetrics as prm
from benchmarks.scorecard.explanations import generate_claims, generate_houses, generate_periods
from polars_regmetrics._cli import main
from tests.helpers import build_sample_frame, for_each_weight, match_approx

# Group 0 vanishes, group 4 is new, and a null is a group.
SHIFTED_FRAME = (
    build_sample_frame(900, groups=5)
    .with_columns(s=pl.int_range(900) % 3)
    .filter(pl.col("g") != pl.when(s=0).then(4).otherwise(0))
    .with_columns(pl.col("g").replace(2, None), pl.col("p") + pl.col("g") * pl.col("s"))
)


@for_each_weight
@pytest.mark.parametrize("metric", ["mae", "rmse", "bias", "wape", "r2", "pearson", "within:2"])
def test_effects_add_up_to_overall_change(metric, weight):
    audit = SHIFTED_FRAME.reg.audit(actual="y", predicted=["p", "base"], weight=weight)
    effects = audit.decompose_change("s", 0, "g", metric=metric)
    totals = effects.group_by("predicted", "split", maintain_order=True).agg(
        (pl.col("mix_effect") + pl.col("rate_effect")).sum()
    )
    expected = audit.split_gap("s", reference=0, metric=metric)["diff"].to_list()
    assert totals["mix_effect"].to_list() == match_approx(expected)
    one_sided = effects.filter(pl.col("g").is_in([0, 4]))
    assert one_sided["rate_effect", "q_value"].unique().rows() == [(0, None)]


@pytest.mark.parametrize(("metric", "power"), [("mae", 1), ("rmse", 2)])
def test_effects_match_definition(metric, power):
    audit = SHIFTED_FRAME.reg.audit(actual="y", predicted="p")
    table = audit.decompose_change("s", 0, "g", metric=metric).filter(split=2)
    s, s0, v, v0 = table["share", "reference_share", "value", "reference_value"].to_numpy().T
    v, v0 = np.where(s > 0, v, v0) ** power, np.where(s0 > 0, v0, v) ** power
    overall = np.array([s @ v, s0 @ v0])
    scale = 1 if power == 1 else np.sqrt(overall).sum()
    mix = (s - s0) * ((v + v0) / 2 - overall.mean()) / scale
    assert table["mix_effect"].to_list() == match_approx(mix.tolist())
    assert table["rate_effect"].to_list() == match_approx(
        ((s + s0) / 2 * (v - v0) / scale).tolist()
    )
    tested = table.drop_nulls("q_value")
    assert (tested["rate_effect_lo"] < tested["rate_effect"]).sum() == 3
    assert (tested["rate_effect"] < tested["rate_effect_hi"]).sum() == 3


def test_offsetting_effects_survive_unchanged_total():
    frame = pl.DataFrame({"s": [0, 0, 1, 1], "g": list("abab"), "e": [1, 3, 3, 1]})
    effects = frame.reg.audit(error="e").decompose_change("s", 0, "g", metric="rmse")
    assert effects["rate_effect"].to_list() == match_approx([2 / 5**0.5, -2 / 5**0.5])


@pytest.mark.parametrize("metric", ["median_ae", "total_error", "max_ae"])
def test_metric_that_is_no_mean_is_refused(metric):
    with pytest.raises(prm.InputError, match=f"{metric} is not"):
        SHIFTED_FRAME.reg.audit(error="p").decompose_change("s", 0, "g", metric=metric)


def test_shift_of_mix_gives_no_degraded_segment():
    audits = (prm.audit(generate_periods(seed), error="err") for seed in range(1, 13))
    assert sum(a.find_degraded_segments("period", 0).height > 0 for a in audits) <= 1


@pytest.mark.parametrize("metric", ["mae", "rmse", "median_ae"])
@pytest.mark.parametrize("has_days", [False, True])
def test_degraded_segment_ranks_first_with_exact_values(metric, has_days):
    frame = generate_periods(1, factor=1.8, has_days=has_days)
    audit = prm.audit(frame, error="err")
    depth = 1 if metric == "median_ae" else 2  # One threshold for all rows favors some pairs.
    row = audit.find_degraded_segments("period", 0, metric=metric, depth=depth).row(0, named=True)
    expected = audit.evaluate(["region", "period"], metrics=metric).filter(region="b")
    assert (row["split"], row["segment"], row["n"]) == (1, "region = b", expected["n"][1])
    assert [row["reference_value"], row["value"]] == match_approx(expected[metric].to_list())


def test_new_group_and_proxy_of_split_do_not_hide_or_fake_degradation():
    frame = generate_periods(2, factor=2).with_columns(
        week=pl.col("period") * 9 + pl.int_range(pl.len()) % 9
    )
    new_rows = (
        frame.filter(period=1).head(900).with_columns(region=pl.lit("e"), err=pl.col("err") * 9)
    )
    found = prm.audit(pl.concat([frame, new_rows]), error="err").find_degraded_segments("period", 0)
    assert found["segment"].to_list() == ["region = b"]


def test_one_day_is_compared_with_its_reference():
    frame = generate_periods(3, factor=3, has_days=True)
    frame = frame.with_columns(
        pl.when(period=1).then(pl.col("day").max()).otherwise("day").alias("day")
    )
    found = prm.audit(frame, error="err").find_degraded_segments("period", 0)
    assert found["segment"][0] == "region = b"


def test_control_removes_findings_that_size_explains():
    audit = prm.audit(generate_claims(1), actual="y", predicted="p")
    assert audit.worst_segments().height > 0
    assert audit.worst_segments(control_for="predicted").is_empty()


@pytest.mark.parametrize("control", ["predicted", "p", ["p", "rooms"]])
def test_control_finds_cheap_neighbourhood(control):
    frame = generate_houses(0)
    audit = prm.audit(frame, actual="y", predicted="p")
    row = audit.worst_segments(["area"], control_for=control).row(0, named=True)
    rows = frame.filter(area="n0")
    assert (row["segment"], row["n"]) == ("area = n0", rows.height)
    assert row["value"] == match_approx((rows["y"] - rows["p"]).abs().mean())
    # The other rows of that size have errors of 8%.
    assert 0.07 < row["reference_value"] / rows["p"].mean() < 0.12


def test_control_by_label_gives_directly_standardized_reference():
    rng = np.random.default_rng(0)
    kind, shop = rng.integers(0, 2, 4000), rng.integers(0, 4, 4000)
    kind = np.where(shop == 0, kind & rng.integers(0, 2, 4000), kind)
    errors = rng.normal(0, (1 + 9 * kind) * (1 + 0.6 * (shop == 0)))
    frame = pl.DataFrame({"kind": kind.astype(str), "shop": shop.astype(str), "e": errors})
    row = frame.reg.audit(error="e").worst_segments(control_for="kind").row(0, named=True)
    means = [np.abs(errors[(kind == k) & (shop > 0)]).mean() for k in (0, 1)]
    assert row["segment"] == "shop = 0"
    assert row["reference_value"] == match_approx(np.take(means, kind[shop == 0]).mean())


def test_report_says_once_that_errors_grow_and_finds_cheap_neighbourhood():
    report = prm.audit(generate_houses(0), actual="y", predicted="p").report()
    assert report.tables["worst_segments"]["segment"].to_list() == ["area = n0"]
    assert "Errors grow with the size of the prediction" in report.to_html()


def test_report_does_not_excuse_inflated_predictions_by_their_size():
    frame = generate_houses(0, bad_error=0.08)
    frame = frame.with_columns(pl.col("p") * pl.when(area="n5").then(100).otherwise(1))
    report = prm.audit(frame, actual="y", predicted="p").report()
    assert report.tables["worst_segments"]["segment"][0] == "area = n5"


def test_report_attributes_change_to_mix_and_hides_small_groups():
    frame = generate_periods(4, factor=1.5)
    frame = pl.concat([frame, frame.tail(3).with_columns(region=pl.lit("secret"))])
    report = prm.audit(frame, error="err").report(split="period", reference=0)
    # The smallest region joins the pool, which would otherwise have three rows.
    assert report.tables["change"]["segment"].to_list() == [*"abc", "other"]
    assert report.tables["degraded_segments"]["segment"][0] == "region = b"
    assert "mostly because the mix of region changed" in report.to_html()
    assert "secret" not in report.to_html()


@pytest.mark.parametrize(
    ("command", "column"),
    [
        ("compute-calibration --bin-count 3", "mean_actual_hi"),
        ("decompose-score --metric mae", "uncertainty"),
        ("decompose-change --split s --reference 0 --by g", "rate_effect"),
        ("find-degraded-segments --split s --reference 0 --column g", "impact"),
        ("worst-segments --column g --control-for predicted", "impact"),
    ],
)
def test_command_writes_its_table(command, column, tmp_path):
    SHIFTED_FRAME.write_csv(path := tmp_path / "rows.csv")
    arguments = [
        *command.split(),
        str(path),
        "--actual",
        "y",
        "--predicted",
        "p",
        "--format",
        "csv",
    ]
    assert pl.read_csv(CliRunner().invoke(main, arguments).stdout.encode())[column].count() > 0


def build_periods(seed, *, promo_shares=(0.5, 0.5), factor=1.0, row_count=6000):
    """Return two periods. Promotions have larger errors, and shop 0 worsens by `factor`."""
    rng, period = np.random.default_rng(seed), np.repeat([0, 1], row_count)
    shop, noise = rng.integers(4, size=len(period)), rng.normal(size=len(period))
    promo = rng.random(len(period)) < np.array(promo_shares)[period]
    scale = np.where(promo, 4, 1) * np.where((shop == 0) & (period == 1), factor, 1)
    p = rng.uniform(0, 1000, len(period))
    columns = {"period": period, "shop": shop.astype(str), "promo": promo, "noise": noise, "p": p}
    return pl.DataFrame({**columns, "y": rng.normal(p, scale)}).reg.audit(actual="y", predicted="p")


@pytest.mark.parametrize("options", [{}, {"columns": "shop", "control_for": "promo"}])
def test_easier_mix_does_not_hide_degradation(options):
    audit = build_periods(0, promo_shares=(0.5, 0.1), factor=1.5)
    row = audit.find_degraded_segments("period", 0, **options).row(0, named=True)
    assert (row["segment"], row["reweighted"]) == ("shop = 0", True)
    assert row["value"] / row["reference_value"] == pytest.approx(1.5, rel=0.12)


def test_nearly_reversed_mix_gives_no_degraded_segment():
    audits = (build_periods(seed, promo_shares=(0.04, 0.96)) for seed in range(6))
    assert sum(a.find_degraded_segments("period", 0).height > 0 for a in audits) <= 1


@pytest.mark.parametrize("metric", ["mae", "rmse", "r2"])
@pytest.mark.parametrize("factor", [3, 30])
def test_large_degradation_outranks_its_supersets(metric, factor):
    audit = build_periods(1, promo_shares=(0, 0), factor=factor)
    assert audit.find_degraded_segments("period", 0, metric=metric)["segment"][0] == "shop = 0"


@pytest.mark.parametrize("metric", ["gini", "spearman"])
def test_rank_metric_finds_cheap_neighbourhood_and_no_other(metric):
    rng = np.random.default_rng(0)
    hood = rng.integers(12, size=6000)
    p = rng.lognormal(hood / 5, 0.3)
    y = p * rng.lognormal(0, np.where(hood == 0, 0.21, 0.08))
    audit = prm.audit({"hood": hood.astype(str), "y": y, "p": p}, actual="y", predicted="p")
    assert audit.worst_segments(metric=metric)["segment"].to_list() == ["hood = 0"]


@pytest.mark.parametrize("metric", ["median_ape", "cod", "spearman"])
def test_metric_averaged_over_long_series_gets_a_verdict(metric):
    rng, (times, series) = np.random.default_rng(0), np.indices((100, 30)).reshape(2, -1)
    y = rng.lognormal(4, 0.4, len(times))
    columns = {name: y * rng.lognormal(0, sd, len(y)) for name, sd in {"p": 0.1, "q": 0.2}.items()}
    audit = prm.audit(actual=y, predicted=columns, time=times, series=series)
    assert audit.compare("q", metric=metric)["verdict"].to_list() == ["better"]

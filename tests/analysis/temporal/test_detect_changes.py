"""`detect_changes`, and the changes on the report's first screen."""

import datetime as dt

import numpy as np
import polars as pl
import pytest

import polars_regmetrics as prm
from benchmarks.scorecard import changes
from tests.helpers import match_approx
from tests.report.page_text import get_summary_text


def build_errors(step_count, rows_per_step, get_scale, seed=0):
    steps = np.repeat(np.arange(step_count), rows_per_step)
    noise = np.random.default_rng(seed).normal(size=len(steps))
    return pl.DataFrame({"t": steps, "e": noise * get_scale(steps)})


def list_changes(frame, metric=None):
    table = prm.audit(frame, error="e", time="t").detect_changes(metric)
    return table["kind", "start", "end"].rows()


@pytest.mark.parametrize(
    ("step_count", "get_scale", "expected"),
    [
        (30, lambda t: 1 + 2 * (t >= 27), [("step", 27, 29)]),
        (5, lambda t: 1 + 14 * (t >= 3), [("step", 3, 4)]),
        (400, lambda t: 1 + 4 * (t < 50), [("step", 50, 399)]),
        (400, lambda t: t >= 300, [("step", 300, 399)]),
        (400, lambda t: 1 + 9 * (t == 123), [("spike", 123, 123)]),
        (400, lambda t: 1 + 9 * (t == 399), [("spike", 399, 399)]),
        (900, lambda t: 1 + 2 * (t >= 890), [("step", 890, 899)]),
        (900, lambda t: 1 + 0.6 * (abs(t - 410) <= 10), [("spike", 400, 420)]),
        (400, lambda t: 1 + t / 100, [("trend", 0, 399)]),
        (600, lambda t: 3.0 ** (t // 200), [("step", 200, 399), ("step", 400, 599)]),
        (400, lambda t: 1 + 2 * (t >= 350) + 9 * (t == 9), [("spike", 9, 9), ("step", 350, 399)]),
        (400, lambda t: 1 + 2 * (t % 7 == 0), []),
        (400, lambda t: 1 + 2 * (t % 7 < 2) + 9 * (t == 39), [("spike", 39, 39)]),
        (365, lambda t: 1 + 99 * (t % 30 == 9), [("spike", t, t) for t in range(9, 365, 30)]),
        (300, lambda t: 7 ** (abs(t - 150) / 150), [("trend", 0, 149), ("trend", 150, 299)]),
        (364, lambda t: 1 + 9 * (t // 52 % 2), [("step", t, t + 51) for t in range(52, 364, 52)]),
        (400, lambda t: 0, []),
        (2, lambda t: 1, []),
    ],
)
def test_injected_change_is_found_with_its_bounds(step_count, get_scale, expected):
    assert list_changes(build_errors(step_count, 100, get_scale)) == expected


def test_step_values_are_observed_means():
    frame = build_errors(60, 50, lambda t: 5 + 70 * (t >= 45))
    (row,) = prm.audit(frame, error="e", time="t").detect_changes().to_dicts()
    before, after = np.split(frame["e"].abs().to_numpy(), [45 * 50])
    assert (row["metric"], row["n"]) == ("mae", len(after))
    assert [row["value"], row["reference_value"]] == match_approx([after.mean(), before.mean()])


def test_change_is_attributed_to_its_group_and_model():
    frame = build_errors(90, 120, lambda t: 1).with_columns(
        g=pl.int_range(pl.len()) % 3, day=dt.date(2024, 1, 1) + pl.duration(days="t")
    )
    is_broken = (pl.col("g") == 2) & (pl.col("day") >= dt.date(2024, 3, 1))
    audit = prm.audit(frame, error={"old": "e", "new": pl.col("e") * (1 + 3 * is_broken)})
    assert audit.detect_changes(by="g")["g", "predicted", "start", "end"].rows() == [
        (2, "new", dt.date(2024, 3, 1), dt.date(2024, 3, 30))
    ]


def test_bias_changes_are_found_in_both_directions():
    frame = build_errors(200, 50, lambda t: 1)
    for offset in (-3, 3):
        shifted = frame.with_columns(pl.col("e") + offset * (pl.col("t") >= 150))
        assert list_changes(shifted, "bias") == [("step", 150, 199)]


def test_nan_error_raises_input_error():
    frame = build_errors(30, 5, lambda t: np.where(t > 20, np.nan, 1))
    with pytest.raises(prm.InputError, match='mae of "e" is not a finite number'):
        list_changes(frame)


def test_errors_near_zero_are_not_a_step():
    frame = build_errors(40, 1, lambda t: np.where(abs(t - 20.5) < 1, 0.001, 1))
    assert list_changes(frame) == []


def test_step_in_recurring_clusters_is_found_for_each():
    frame = build_errors(60, 200, lambda t: 1 + 9 * (t >= 40)).with_columns(
        c=pl.int_range(pl.len()) % 4
    )
    table = prm.audit(frame, error="e", time="t", cluster="c").detect_changes(by="c")
    assert table["c", "start"].rows() == [(c, 40) for c in range(4)]


def test_first_screen_names_collapse_of_other_model():
    frame = build_errors(100, 50, lambda t: 1 + 9 * (t >= 90)).with_columns(
        old=build_errors(100, 50, lambda t: 1.5, seed=1)["e"]
    )
    report = prm.audit(frame, error=["old", "e"], time="t").report()
    assert "“e” broke. Across all rows, MAE has been" in get_summary_text(report)


def test_first_screen_names_spike_on_few_rows_without_its_value():
    frame = build_errors(100, 4, lambda t: 1 + 99 * (t == 50))
    report = prm.audit(frame, error="e", time="t").report()
    assert "at 50, on 4 rows." in get_summary_text(report)
    assert report.tables["trends"]["value"].is_null().all()


def test_undated_row_and_sentinel_time_do_not_hide_step():
    frame = build_errors(200, 50, lambda t: 1 + 3 * (t >= 150))
    extra_rows = pl.DataFrame({"t": [99_999, None], "e": [50.0, 50.0]})
    assert list_changes(pl.concat([frame, extra_rows])) == [("step", 150, 199)]


def test_one_outlying_row_is_not_a_spike():
    frame = build_errors(200, 50, lambda t: 1)
    assert list_changes(frame.with_columns(frame["e"].scatter(5000, 900.0))) == []


@pytest.mark.parametrize("rate", [0.05, 0.2])
def test_events_of_intermittent_demand_are_not_spikes(rate):
    rng = np.random.default_rng(3)
    errors = rng.poisson(rate, 365) - rate * rng.uniform(0.8, 1.2, 365)
    assert list_changes(pl.DataFrame({"t": range(365), "e": errors}), "rmse") == []


def test_one_bad_cluster_is_not_a_change():
    frame = build_errors(120, 40, lambda t: 1 + 3 * (t >= 100)).with_columns(c=pl.col("t") // 20)
    assert prm.audit(frame, error="e", time="t").detect_changes().height == 1
    assert prm.audit(frame, error="e", time="t", cluster="c").detect_changes().is_empty()


@pytest.mark.parametrize(
    ("kind", "day"), [("step", changes.STEP_DAY), ("spike", changes.OUTAGE_DAY)]
)
def test_first_screen_names_change_with_its_date(kind, day):
    audit = changes.simulate_audit(changes.Scenario(), kind, seed=0, factor=10)
    assert str(day) in get_summary_text(audit.report())


@pytest.mark.parametrize("options", [{"day_count": 60}, {"days_per_shock": 30}])
def test_autocorrelated_noise_gives_few_changes(options):
    scenario = changes.Scenario(**options)
    assert sum(changes.find_change(scenario, "step", seed, 1) for seed in range(40)) <= 4


@pytest.mark.parametrize("roles", [{}, {"series": "store"}, {"cluster": "store"}])
@pytest.mark.parametrize(("factor", "kinds"), [(1, ["mix"]), (2, ["mix", "step"])])
def test_new_series_are_a_mix_and_do_not_hide_a_step(roles, factor, kinds, tmp_path):
    stores, days = np.indices((35, 80)).reshape(2, -1)
    scales = np.where(stores >= 30, 8, 1) * np.where(days >= 60, factor, 1)
    frame = pl.DataFrame(
        {"store": stores, "t": days, "e": np.random.default_rng(0).normal(0, scales)}
    )
    audit = prm.audit(frame.filter((stores < 30) | (days >= 30)), error="e", time="t", **roles)
    for each in (audit, prm.load_state(audit.save_state(tmp_path / "state.parquet"))):
        found = each.detect_changes()
        assert found["kind"].to_list() == kinds
        assert abs(found["start"] - pl.Series([30, 60][: len(kinds)])).max() <= 1


def test_invalid_argument_raises_input_error():
    audit = prm.audit(build_errors(30, 5, lambda t: 1), error="e")
    with pytest.raises(prm.InputError, match="detect_changes needs a date column"):
        audit.detect_changes()
    with pytest.raises(prm.InputError, match="fdr"):
        audit.detect_changes(fdr=5)
    with pytest.raises(prm.InputError, match="max_ae depends on one extreme row"):
        audit.detect_changes("max_ae")

"""Dependence that no role names: dates in text, repeated ids, and panels in daily states."""

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import polars_regmetrics as prm
from benchmarks.scorecard import folds, panels
from tests.helpers import match_approx

DAYS = panels.generate_panel(panels.DAYS["60 days, AR(1) 0.6"], seed=0).select("day", "a")
FOLDS = folds.cross_validate(seed=0)
MODELS = {"actual": "y", "predicted": ["a", "b"]}


def evaluate_weeks(data, **roles):
    return prm.audit(data, error="a", **roles).over_time("1w").drop("period", "partial")


@pytest.mark.parametrize(
    "format", ["%F", "%F 08:30:00", "%FT08:30", "%FT08:30:00.123Z", "%F 08:30:00+02:00"]
)
@pytest.mark.parametrize("roles", [{}, {"time": "day"}])
def test_iso_text_is_the_time(format, roles):
    texts = DAYS.with_columns(pl.col("day").dt.strftime(format))
    assert_frame_equal(evaluate_weeks(texts, **roles), evaluate_weeks(DAYS))


def test_iso_text_is_the_time_in_every_source(tmp_path):
    texts = DAYS.with_columns(pl.col("day").cast(pl.String), loaded=pl.date(2025, 1, 1))
    texts.write_parquet(path := tmp_path / "rows.parquet")
    state = prm.audit(texts.drop("loaded"), error="a").save_state(tmp_path / "state.parquet")
    expected = prm.audit(DAYS, error="a").evaluate(ci=0.95)
    sources = (texts.lazy(), texts.to_pandas(), path, texts.cast({"day": pl.Categorical}))
    for audit in (*(prm.audit(source, error="a") for source in sources), prm.load_state(state)):
        assert_frame_equal(audit.evaluate(ci=0.95), expected)


def test_backtest_reads_times_in_text():
    rows = DAYS.unique("day").sort("day").with_columns(id=pl.lit("x"), y=pl.col("a").cum_sum())
    past, future = rows[:40].drop("a"), rows[40:].with_columns(cutoff=rows["day"][39])

    def evaluate(convert):
        roles = {"actual": "y", "predicted": "a", "series": "id", "cutoff": "cutoff"}
        return prm.audit(convert(future), history=convert(past), **roles).evaluate("horizon")

    assert_frame_equal(evaluate(lambda x: x.cast({pl.Date: pl.String})), evaluate(lambda x: x))


@pytest.mark.parametrize("interface", [pl.DataFrame, pl.LazyFrame, pl.DataFrame.to_pandas])
@pytest.mark.parametrize("row_count", [200, 25_000])
@pytest.mark.parametrize("roles", [MODELS, {"error": ["a", "b"]}], ids=["actuals", "errors"])
def test_repeated_id_equals_named_cluster(interface, row_count, roles):
    rng = np.random.default_rng(0)
    y, a, b = np.tile(rng.normal(size=(3, row_count)), 3)
    frame = pl.DataFrame({"row": np.tile(np.arange(row_count), 3), "y": y, "b": b})
    data = interface(frame.with_columns(a=a + rng.normal(0, 0.1, len(a))))
    assert_frame_equal(*(prm.audit(data, **roles, cluster=c).compare("a") for c in (None, "row")))


@pytest.mark.parametrize("event_rate", [0.002, 5])
def test_labels_and_copies_of_the_actual_are_no_ids(event_rate):
    rng = np.random.default_rng(0)
    counts = rng.poisson(event_rate, 3000)
    frame = pl.DataFrame(
        {"y": counts, "copy": counts, "shop": np.arange(3000) // 6, "id": range(3000)}
    )
    assert "independent" in repr(prm.audit(frame.with_columns(p=0.5), actual="y", predicted="p"))


@pytest.mark.parametrize(
    ("frame", "fold"),
    [
        (FOLDS, ["repeat", "fold"]),
        (FOLDS.drop("row_id"), ["fold", "repeat"]),
        (FOLDS.with_columns(fit=pl.col("repeat") * 5 + pl.col("fold")), "fit"),
    ],
)
def test_folds_give_corrected_resampled_t_test(frame, fold, tmp_path):
    audit = prm.audit(frame, **MODELS, fold=fold, cluster=False)
    for each in (audit, prm.load_state(audit.save_state(tmp_path / "state.parquet"))):
        assert each.compare("a")["p_value"][0] == match_approx(
            folds.compute_corrected_p_value(FOLDS)
        )


def test_fold_that_scores_every_row_raises():
    with pytest.raises(prm.InputError, match='each value of "repeat" scores every row'):
        prm.audit(FOLDS, **MODELS, fold="repeat").compare("a")


def test_list_of_clusters_is_one_key(tmp_path):
    FOLDS.write_csv(path := tmp_path / "rows.csv")
    key = pl.col("repeat") * 5 + pl.col("fold")
    expected = prm.audit(FOLDS, **MODELS, cluster=key).compare("a")
    audit = prm.audit(path, **MODELS, cluster=["repeat", "fold"])
    for each in (audit, prm.load_state(audit.save_state(tmp_path / "state.parquet"))):
        assert_frame_equal(each.compare("a"), expected)
    assert audit.worst_segments("row_id").is_empty()


def save_days(frame, directory, first_day_count=1):
    days = frame.partition_by("day")
    for index, rows in enumerate([pl.concat(days[:first_day_count]), *days[first_day_count:]]):
        prm.audit(rows, error=["a", "b"]).save_state(directory / f"{index}.parquet")
    return prm.load_state(directory)


@pytest.mark.parametrize(
    ("store_count", "item_count", "first_day_count", "tolerance"),
    [(20, 1, 1, 1e-9), (20, 1, 4, 1e-9), (5, 4, 1, 1e-9), (400, 1, 1, 0.3)],
)
def test_daily_states_keep_the_series(
    store_count, item_count, first_day_count, tolerance, tmp_path
):
    frame = panels.generate_panel(panels.Panel(store_count, 8, 0.6, items_per_store=item_count), 0)
    frame = frame.with_row_index("request")
    audits = (save_days(frame, tmp_path, first_day_count), prm.audit(frame, error=["a", "b"]))
    actual, expected = (np.ptp(audit.compare("a")["diff_lo", "diff_hi"].row(0)) for audit in audits)
    assert actual == match_approx(expected, tolerance)
    assert 'same series, "store' in repr(audits[0])
    assert "request" not in repr(audits[0])
    assert pl.read_parquet(tmp_path / "1.parquet").height <= store_count * item_count

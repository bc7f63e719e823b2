"""Each form of the same data gives the same answers, though a question reads only part of it."""

import datetime as dt
import tempfile

import polars as pl
import polars.selectors as cs
import pytest
from polars.testing import assert_frame_equal

import polars_regmetrics as prm
from polars_regmetrics._engine.execution import cache
from tests.helpers import build_sample_frame

ROW = pl.int_range(1500)
FRAME = build_sample_frame(1500).with_columns(
    day=pl.when(ROW >= 120).then(dt.date(2024, 1, 1) + pl.duration(days=ROW // 10)),
    p=pl.col("p") + 9 * (pl.col("g") == 1),
)


@prm.metric
def on_heavy_rows(rows):
    return rows.mean(pl.when(pl.col("w") > 1).then(rows.error))


QUESTIONS = {
    "intervals": lambda audit: audit.evaluate("g", metrics=["mae", "median_ae"], ci=0.9),
    "selector": lambda audit: audit.evaluate(cs.integer(), metrics="median_ae"),
    "dtype_of": lambda audit: audit.diagnose(pl.col("g").cast(pl.dtype_of("w"))).drop("reasons"),
    "other columns": lambda audit: audit.evaluate(metrics=["mase:scale", on_heavy_rows], ci=0.9),
    "check": lambda audit: audit.check('"mase:scale" < 9 AND mae_hi < 9', by="g"),
    "counts alone": lambda audit: audit.check("n > 100"),
    "over_time": lambda audit: audit.over_time("1mo", ci=None),
    "segments": lambda audit: audit.worst_segments(),
}


@pytest.mark.parametrize("question", QUESTIONS.values(), ids=QUESTIONS)
@pytest.mark.parametrize("is_held", [True, False], ids=["held", "streamed"])
def test_every_form_gives_the_same(question, is_held, tmp_path, monkeypatch):
    if not is_held:
        monkeypatch.setattr(cache, "_MAX_CACHED_BYTES", 0)
        monkeypatch.setattr(cache, "_MAX_CACHED_TEXT_BYTES", 0)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    FRAME.write_csv(path := tmp_path / "data.csv")
    expected = question(prm.audit(FRAME, actual="y", predicted="p"))
    assert expected["n"].min() > 0
    objects = FRAME.to_pandas(date_as_object=True)
    for data in (FRAME.lazy(), path, objects):
        assert_frame_equal(question(prm.audit(data, actual="y", predicted="p")), expected)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    "change",
    [
        lambda table: table.assign(junk=[1, "a"] * 750),
        lambda table: table.set_index("g", drop=False),
        lambda table: table.set_index("g", append=True),
    ],
)
def test_pandas_tables_as_people_have_them(change):
    tables = [
        prm.audit(data, error="p").evaluate("g") for data in (change(FRAME.to_pandas()), FRAME)
    ]
    assert_frame_equal(*tables)


def test_a_chart_reads_no_date_that_it_does_not_use(tmp_path):
    build_sample_frame().with_columns(day=pl.lit("03/04/2024")).write_csv(
        path := tmp_path / "data.csv"
    )
    audit = prm.audit(path, actual="y", predicted="p", independent=True)
    assert prm.report.qq(audit).to_dict()["layer"]


def test_odd_column_types_are_no_obstacle():
    frame = build_sample_frame(400).with_columns(
        wide=pl.int_range(400).cast(pl.Int128), thing=pl.Series([object()] * 400, dtype=pl.Object)
    )
    audit = frame.reg.audit(actual="y", predicted="p")
    assert audit.segments("wide")["n"].sum() == 400
    assert audit.worst_rows(3).height == 3

"""The report's tables, and its page as a file."""

import numpy as np
import platformdirs
import polars as pl
import pytest
import vl_convert

import polars_regmetrics as prm
from polars_regmetrics._report.runtime import load_runtime
from tests.helpers import build_sample_frame, match_approx, replace_values
from tests.report.cases import CASES, get_case_report
from tests.report.page_text import get_page_content, get_page_text, get_summary_text


def test_page_size_does_not_grow_with_row_count():
    small, large = (
        len(
            build_sample_frame(rows)
            .reg.audit(actual="y", predicted="p")
            .report(["g", "w"])
            .to_html()
        )
        for rows in (10_000, 300_000)
    )
    assert large < 1.02 * small


def test_small_segments_are_pooled_in_text_and_chart_data():
    names = ["common"] * 490 + [f"rare{i}" for i in range(9)] + ["secret"]
    frame = build_sample_frame(500).with_columns(
        g=pl.Series(names), y=pl.col("y") + 1000 * (pl.int_range(500) > 489)
    )
    report = frame.reg.audit(actual="y", predicted="p").report("g")
    assert report.tables["segments"].select("segment", "n").rows() == [
        ("common", 490),
        ("other", 10),
    ]
    content = get_page_content(report)
    assert [name for name in ("common", "rare", "secret") if name in content] == ["common"]


def test_reference_rows_affect_only_split_section():
    frame = build_sample_frame(3000).with_columns(
        s=pl.when(pl.col("g") == 0).then(pl.lit("train")).otherwise(pl.lit("test"))
    )
    frame = frame.with_columns(
        p=pl.when(s="train").then(pl.col("y") + pl.col("w") / 9).otherwise("p")
    )
    report = frame.reg.audit(actual="y", predicted="p").report("w", split="s")
    expected_report = frame.filter(s="test").reg.audit(actual="y", predicted="p").report("w")
    for name in expected_report.tables.keys() - {"rows"}:
        assert report.tables[name].select(pl.col(pl.Float64, pl.Int64)).rows() == [
            tuple(match_approx(list(row)))
            for row in expected_report.tables[name].select(pl.col(pl.Float64, pl.Int64)).rows()
        ], name
    assert "overfitting" in get_summary_text(report)


def test_chart_tables_match_numpy():
    frame = build_sample_frame(20_000).with_columns(
        e=np.random.default_rng(0).standard_t(3, 20_000)
    )
    tables, e = frame.reg.audit(error="e").report("g").tables, frame["e"].to_numpy()
    bins = tables["error_distribution"]
    assert bins["rows"].sum() == len(e)
    for low, high, rows in bins.filter(~pl.col("is_open")).select("^error_.*$", "rows").rows():
        assert rows == ((e >= low) & (e < high)).sum()
    curve, qq = tables["cumulative_error"], tables["qq"]
    tolerances = {"rtol": 0.02, "atol": 0.002}
    np.testing.assert_allclose(
        curve["absolute_error"], np.quantile(np.abs(e), curve["share"]), **tolerances
    )
    np.testing.assert_allclose(qq["error"], np.quantile(e, qq["level"]), **tolerances)
    top_share = tables["loss_concentration"].filter(largest=0.1)["squared"].item()
    assert top_share == match_approx(np.sort(e**2)[-2000:].sum() / (e**2).sum(), 0.005)
    expected = [np.quantile(e[frame["g"] == g], 0.95) for g in range(3)]
    np.testing.assert_allclose(tables["error_distribution: g"]["p95"], expected, **tolerances)


@pytest.mark.parametrize("case", CASES)
def test_edge_case_report_has_valid_charts_and_no_nan_text(case):
    report = get_case_report(case)
    # `to_json` validates the chart against the Vega-Lite schema.
    specifications = [chart.to_json() for chart in report.charts.values()]
    assert specifications
    assert not any("</script" in specification for specification in specifications)
    assert "NaN" not in get_page_text(report).replace("a NaN or", "")


def test_report_without_scored_rows_raises_input_error():
    with pytest.raises(prm.InputError, match="No row can be scored: 60 have no actual"):
        build_sample_frame().with_columns(y=None).reg.audit(actual="y", predicted="p").report()


def test_save_does_not_overwrite_input_file(tmp_path):
    build_sample_frame().write_parquet(tmp_path / "a.parquet")
    content = (tmp_path / "a.parquet").read_bytes()
    with pytest.raises(prm.InputError, match="is an input"):
        prm.audit(tmp_path / "a.parquet", error="p").report().save(tmp_path / "a.parquet")
    assert (tmp_path / "a.parquet").read_bytes() == content


def test_label_named_other_is_kept_apart_from_pool():
    table = get_case_report("special labels").tables["segments"].filter(predicted="p")
    counts = dict(table["segment", "n"].rows())
    assert (counts["other"], counts["other (pooled)"]) == (150, 12)


def test_worst_labels_are_kept_beyond_limit():
    labels = np.arange(2100).repeat(10)
    frame = pl.DataFrame({"g": labels.astype(str), "e": labels + 1.0})
    table = frame.reg.audit(error="e").report("g").tables["segments"]
    assert {*table["segment"]} == {*map(str, range(100, 2100)), "other"}
    assert table.filter(segment="other")["n", "value"].row(0) == (1000, 50.5)


def test_segment_conditions_select_exactly_used_rows():
    frame = build_sample_frame(3000).with_columns(
        s=pl.Series(["train", "test", None] * 1000), p=pl.col("p") + 9 * (pl.col("g") == 0)
    )
    for name, start, value in [
        ("y", 0, None),
        ("p", 50, np.nan),
        ("base", 99, None),
        ("w", 200, 0),
    ]:
        frame = replace_values(frame, [name], range(start, start + 40), value)
    audit = frame.reg.audit(actual="y", predicted=["p", "base"], weight="w")
    tables = audit.report(["g", "scale"], split="s").tables
    for name in ("segments", "worst_segments"):
        conditions = tables[name].drop_nulls("where")
        counts = [frame.filter(pl.sql_expr(where)).height for where in conditions["where"]]
        assert counts == conditions["n"].to_list() != []


def test_javascript_bundle_is_cached_and_tolerates_unwritable_cache(tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(vl_convert, "javascript_bundle", lambda **_: calls.append(1) or "script")
    (tmp_path / "file").touch()
    for directory, bundle_count in [("cache", 1), ("cache", 1), ("file", 2)]:
        monkeypatch.setattr(
            platformdirs,
            "user_cache_path",
            lambda name, directory_name=directory: tmp_path / directory_name / name,
        )
        assert (load_runtime.__wrapped__(), len(calls)) == (
            "script",
            bundle_count,
        )

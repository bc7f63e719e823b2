"""How often a report and a chart read their rows."""

from functools import partial

import pytest
from polars.io.plugins import register_io_source
from polars.testing import assert_frame_equal

from polars_regmetrics import report
from polars_regmetrics._engine.execution import cache, order_statistics, passes
from polars_regmetrics._report.sections import calibration
from tests.report.test_calls import build_frame, create_point_audit

ROW_COUNT = 24_000  # More than any sample of the first rows.


class CountingSource:
    """A `frame` of `rows` that counts how often all of them are read."""

    def __init__(self, rows):
        self._rows, self.pass_count = rows, 0
        self.frame = register_io_source(self._read_batches, schema=rows.schema)

    def _read_batches(self, names, predicate, row_limit, _):
        rows = self._rows if row_limit is None else self._rows.head(row_limit)
        self.pass_count += rows.height == self._rows.height
        rows = rows if predicate is None else rows.filter(predicate)
        yield from (rows if names is None else rows[names]).iter_slices(25_000)


@pytest.fixture
def without_cache(monkeypatch):
    """Treat every table as too large for memory."""
    monkeypatch.setattr(cache, "_MAX_CACHED_BYTES", 0)
    monkeypatch.setattr(calibration, "_MAX_SORTED_ROWS", 5000)
    monkeypatch.setattr(order_statistics, "_MAX_SORTED_ROWS", 5000)


def count_passes(analyze, model_count):
    source = CountingSource(build_frame(ROW_COUNT, model_count))
    analyze(create_point_audit(source.frame))
    return source.pass_count


@pytest.mark.usefixtures("without_cache")
def test_shared_passes_give_tables_of_rows_in_memory(monkeypatch):
    monkeypatch.setattr(passes, "_MAX_BATCH_BYTES", 2**17)
    frame, options = build_frame(6000, 2), {"segments": ["area", "shop"], "split": "split"}
    streamed, expected = (create_point_audit(x).report(**options) for x in (frame.lazy(), frame))
    assert expected.tables.keys() ^ streamed.tables.keys() == {"incidents", "incident_history"}
    assert "Incidents were not searched" in streamed.to_html()
    for name, table in streamed.tables.items():
        assert_frame_equal(table, expected.tables[name], rel_tol=1e-7)


@pytest.mark.usefixtures("without_cache")
def test_report_reads_stream_at_most_14_times_for_one_and_six_models():
    one, six = (
        count_passes(lambda audit: audit.report(["area", "shop"]), count) for count in (1, 6)
    )
    # The model with the most failing segments decides the count.
    assert one <= six <= min(one + 1, 14)


@pytest.mark.usefixtures("without_cache")
def test_splits_and_baseline_stay_within_limit():
    assert count_passes(lambda audit: audit.report("shop", split="split", baseline="m0"), 2) <= 14


def test_report_reads_table_that_fits_in_memory_twice():
    """One read counts the rows, and one loads them."""
    assert count_passes(lambda audit: audit.report("shop"), 2) == 2


@pytest.mark.usefixtures("without_cache")
@pytest.mark.parametrize(
    ("draw_chart", "analyze"),
    [
        (report.worst_segments, lambda audit: audit.worst_segments()),
        (report.plot_lift, lambda audit: audit.compute_calibration()),
        (report.calibration, lambda audit: audit.compute_calibration()),
        (partial(report.leaderboard, baseline="m0"), lambda audit: audit.compare("m0")),
        (partial(report.split_gap, split="split"), lambda audit: audit.split_gap("split")),
        (partial(report.drift, metric="mae"), lambda audit: audit.over_time(metrics="mae")),
        (partial(report.segment_chart, by="shop"), lambda audit: audit.segments("shop", ci=0.95)),
        (report.qq, lambda audit: audit.diagnose()),
    ],
)
def test_chart_costs_no_more_passes_than_its_analysis(draw_chart, analyze):
    assert 0 < count_passes(draw_chart, 2) <= count_passes(analyze, 2)

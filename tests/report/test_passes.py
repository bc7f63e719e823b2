"""How often a report and a chart read their rows."""

import pytest
from polars.io.plugins import register_io_source
from polars.testing import assert_frame_equal

from polars_regmetrics._engine.execution import cache, order_statistics, passes
from polars_regmetrics._report.sections import calibration
from tests.report.test_calls import build_frame, create_point_audit

ROW_COUNT = 60_000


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
    monkeypatch.setattr(passes, "_MAX_BATCH_BYTES", 2**18)
    frame, options = build_frame(12_000, 2), {"segments": ["area", "shop"], "split": "split"}
    streamed, expected = (create_point_audit(x).report(**options) for x in (frame.lazy(), frame))
    assert streamed.tables.keys() == expected.tables.keys()
    for name, table in expected.tables.items():
        assert_frame_equal(streamed.tables[name], table, rel_tol=1e-7)

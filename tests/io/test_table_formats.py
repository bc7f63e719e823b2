"""Delta, Iceberg and Hudi directories, and workbooks with several tables."""

import polars as pl
import pytest
import xlsxwriter

import polars_regmetrics as prm
from polars_regmetrics._io.files import table_formats

ROLES = {"actual": "y", "predicted": "p"}


@pytest.fixture
def delta_path(tmp_path):
    path, options = tmp_path / "table", {"partition_by": "g"}
    for prediction in (50.0, 11.0):
        rows = pl.DataFrame({"g": ["a", "b"], "y": 10.0, "p": prediction})
        rows.write_delta(path, mode="overwrite", delta_write_options=options)
    return path


def test_delta_table_has_only_current_rows(delta_path):
    for path in (delta_path, delta_path.parent, delta_path.parent / "*"):
        assert prm.audit(path, **ROLES).evaluate("g")["n", "mae"].rows() == [(1, 1), (1, 1)]


@pytest.mark.parametrize("part", ["g=a", "*", "*/*.parquet", "**/*.parquet"])
def test_files_of_delta_table_are_refused(delta_path, part):
    with pytest.raises(prm.InputError, match=r"files of the Delta table .* itself"):
        prm.audit(delta_path / part, **ROLES)


def test_delta_table_without_extra_or_log_is_refused(delta_path, monkeypatch):
    for path in (delta_path / "_delta_log").iterdir():
        path.write_text("{")
    with pytest.raises(prm.InputError, match="Cannot read the Delta table"):
        prm.audit(delta_path, **ROLES)
    monkeypatch.setattr(table_formats, "find_spec", lambda _: None)
    with pytest.raises(prm.InputError, match='needs the "delta" extra'):
        prm.audit(delta_path, **ROLES)


@pytest.mark.parametrize("part", ["", "data"])
@pytest.mark.parametrize(
    ("name", "marker"), [("Iceberg", "metadata/v1.metadata.json"), ("Hudi", ".hoodie/a.commit")]
)
def test_other_table_formats_are_refused_by_name(tmp_path, name, marker, part):
    for path in (tmp_path / marker, tmp_path / "data" / "a.csv"):
        path.parent.mkdir()
        path.write_text("y,p\n1,2\n")
    with pytest.raises(prm.InputError, match=f"files of the {name} table"):
        prm.audit(tmp_path / part, **ROLES)


@pytest.mark.parametrize("sheet", [None, "forecasts"])
def test_one_workbook_holds_predictions_actuals_and_history(tmp_path, sheet):
    rows, path = pl.DataFrame({"t": range(9), "y": range(0, 18, 2)}), tmp_path / "book.xlsx"
    sheets = {
        "forecasts": rows[6:].select("t", p=pl.col("y") + 1),
        "Actuals": rows[6:],
        "History": rows[:6],
    }
    with xlsxwriter.Workbook(path) as workbook:
        for name, table in sheets.items():
            table.write_excel(workbook, worksheet=name)
    audit = prm.audit(path, actuals=path, history=path, keys="t", time="t", sheet=sheet, **ROLES)
    assert audit.evaluate()["n", "n_unpredicted", "mase"].row(0) == (3, 0, 0.5)

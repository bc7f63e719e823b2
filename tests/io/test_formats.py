import gzip

import polars as pl
import pytest
import xlsxwriter
from polars.testing import assert_frame_equal

import polars_regmetrics as prm
from tests.io.samples import (
    build_table,
    compute_expected,
    create_audit,
    evaluate_groups,
    write_file,
)


def write_workbook(frame, path):
    with xlsxwriter.Workbook(path) as workbook:
        workbook.add_worksheet("Notes").write("A1", "Read me")
        frame.write_excel(workbook, "Data", position="B3")
        workbook.get_worksheet_by_name("Data").write("A1", "A title")


def write_cells(directory, rows):
    """Write `rows` from cell B2. A text that starts with # becomes a formula error."""
    with xlsxwriter.Workbook(path := directory / "a.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        for row_index, row in enumerate(rows, 1):
            for column_index, cell in enumerate(row, 1):
                if str(cell).startswith("#"):
                    sheet.write_formula(row_index, column_index, "=1/0", None, cell)
                else:
                    sheet.write(row_index, column_index, cell)
    return path


WRITERS = {
    "parquet": pl.DataFrame.write_parquet,
    "arrow": pl.DataFrame.write_ipc,
    "arrows": pl.DataFrame.write_ipc_stream,
    "jsonl": pl.DataFrame.write_ndjson,
    "json": pl.DataFrame.write_json,
    "tsv": lambda frame, path: frame.write_csv(path, separator="\t"),
    "xlsx": write_workbook,
}


@pytest.mark.parametrize("extension", WRITERS)
@pytest.mark.parametrize("name", ["a.{}", "a.{}.gz", "part-0", "part-0.gz"])
def test_format_gives_same_result_as_frame(name, extension, tmp_path):
    WRITERS[extension](build_table(200), path := tmp_path / f"a.{extension}")
    path = path.rename(tmp_path / name.format(extension))
    if name.endswith(".gz"):
        path.write_bytes(gzip.compress(path.read_bytes()))
    assert_frame_equal(evaluate_groups(tmp_path), compute_expected(200))


def test_parquet_index_of_dates_is_time(tmp_path):
    table = build_table(200)
    table.to_pandas().set_index("day").rename_axis(None).to_parquet(path := tmp_path / "a.parquet")
    assert_frame_equal(evaluate_groups(path), evaluate_groups(table))


def test_json_lines_accepts_python_nan(tmp_path):
    path = write_file(tmp_path, '{"g": 1, "e": NaN}\n\n{"g": 2, "e": -2}\n', "a.jsonl")
    assert prm.audit(path, error="e").evaluate("g")["mae"].fill_nan(-1).to_list() == [-1, 2]


def test_invalid_json_error_names_line(tmp_path):
    with pytest.raises(prm.InputError, match=r"Line 2 of .* is not JSON"):
        prm.audit(write_file(tmp_path, '{"e": 1}\n{"e": 2,}\n', "a.jsonl"), error="e")


def test_excel_serial_dates_are_rejected(tmp_path):
    pl.DataFrame({"date": range(45_000, 45_050), "e": range(50)}).write_excel(tmp_path / "a.xlsx")
    with pytest.raises(prm.InputError, match="serial number"):
        prm.audit(tmp_path / "a.xlsx", error="e").evaluate(ci=0.95)


@pytest.mark.parametrize(("text", "decimal"), [("0.5", None), ("0,5", None), ("0,5", ",")])
def test_excel_numbers_beside_text_are_exact(text, decimal, tmp_path):
    values = [1.234, -3e-12, 0.123456789012345, 7]
    rows = [["id", "y", "p"], *([i, y, 0] for i, y in enumerate([*values, text, "n.a."]))]
    result = create_audit(write_cells(tmp_path, rows), decimal=decimal).evaluate("id")
    assert result["bias"].to_list() == [*values, 0.5, None]


@pytest.mark.parametrize("other_cell", [3, "3", "#N/A"])
def test_excel_formula_error_is_rejected(other_cell, tmp_path):
    path = write_cells(tmp_path, [["y", "p"], [1, other_cell], [2, "#DIV/0!"]])
    with pytest.raises(prm.InputError, match=r'Column "p", line 4 .* formula error'):
        create_audit(path).evaluate()


def test_excel_not_available_error_is_missing(tmp_path):
    path = write_cells(tmp_path, [["y", "p", "note"], [1, 3, "#REF!"], ["#N/A", 2, "a"]])
    assert create_audit(path).evaluate()["n", "n_missing", "mae"].row(0) == (1, 1, 2)

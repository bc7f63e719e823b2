import re

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import polars_regmetrics as prm
from polars_regmetrics._io.files import FileTable
from tests.io.samples import (
    build_table,
    compute_expected,
    create_audit,
    evaluate_groups,
    for_each_size,
    write_file,
)


def transform_rows(transform, **csv_options):
    def format_csv(frame):
        header, *rows = frame.write_csv(**csv_options).splitlines()
        return "\n".join([header, *transform(rows)]) + "\n"

    return format_csv


def format_numbers(format_number, **csv_options):
    numbers = pl.col("y", "p").map_elements(format_number, pl.String)
    return lambda frame: frame.with_columns(numbers).write_csv(**csv_options)


def replace_marks(old, new):
    return lambda number: f"{number:,.2f}".translate(str.maketrans(old, new))


def add_row_names(template, **csv_options):
    return transform_rows(
        lambda rows: [template.format(index) + row for index, row in enumerate(rows, 1)],
        **csv_options,
    )


CSV_WRITERS = {
    "clean": pl.DataFrame.write_csv,
    "tabs": lambda f: f.write_csv(separator="\t"),
    "semicolons and decimal commas": lambda f: f.write_csv(separator=";", decimal_comma=True),
    "thousands commas": format_numbers(replace_marks("", "")),
    "thousands points": format_numbers(replace_marks(",.", ".,"), separator=";"),
    "thousands spaces": format_numbers(replace_marks(",-", "\u00a0−")),
    "accounting": format_numbers(lambda x: f"$ ({-x:,.2f})" if x < 0 else f"${x:,.2f} "),
    "trailing minus": format_numbers(lambda x: f"{abs(x):.2f}{'-' * (x < 0)}"),
    "byte-order mark": lambda f: f.write_csv(include_bom=True, line_terminator="\r\n"),
    "carriage returns": lambda f: f.write_csv(line_terminator="\r"),
    "title": lambda f: 'Forecast of y, "draft"\n\n' + f.write_csv(),
    "blank rows": transform_rows(lambda rows: [*rows[:-3], "", " ", *rows[-3:], ",,,,", ""]),
    "quoted": lambda f: f.write_csv(quote_style="always"),
    "quoted separators": lambda f: f.with_columns(a=pl.lit("x,\ny"), b=None).write_csv(),
    "N/A on the last line": lambda f: f.write_csv(null_value="N/A"),
    "index": lambda f: f.with_row_index("Unnamed: 0").write_csv().removeprefix("Unnamed: 0"),
    "unnamed dates": lambda f: f.write_csv().removeprefix("day"),
    "unnamed copy of the dates": lambda f: (
        f.select(pl.col("day").alias("_"), pl.all()).write_csv().replace("_", "")
    ),
    "row names": add_row_names("{},"),
    "R write.table": add_row_names(
        '"r{}" ', separator=" ", quote_style="non_numeric", null_value="NA"
    ),
    "header spelling": lambda f: f.rename(lambda name: f" {name.upper()} ").write_csv(),
    "spaces": lambda f: f.write_csv().replace(",", ", "),
    "trailing separator": transform_rows(lambda rows: [row + "," for row in rows]),
    "day first": lambda f: f.write_csv(date_format="%d/%m/%Y"),
    "day first, short year": lambda f: f.write_csv(date_format="%d/%m/%y"),
    "month first": lambda f: f.write_csv(date_format="%-m/%-d/%y"),
    "month names": lambda f: f.write_csv(date_format="%d %b %Y"),
    "times": lambda f: f.write_csv(date_format="%Y-%m-%dT00:00:00Z"),
}


@pytest.mark.parametrize("format_csv", CSV_WRITERS.values(), ids=CSV_WRITERS)
@for_each_size
def test_csv_dialect_gives_same_result_as_frame(format_csv, row_count, tmp_path):
    table = build_table(row_count)
    path = write_file(tmp_path, format_csv(table), "a [1].CSV")
    assert_frame_equal(evaluate_groups(path), compute_expected(row_count))


@pytest.mark.parametrize("code", ["007", "+7"])
def test_cell_outside_sample_changes_dtype(code, tmp_path):
    path = write_file(
        tmp_path, "code,y,p\n" + f"{'7,1,0\n' * 6000}{code},2.5,0\n{'7,1,0\n' * 6000}"
    )
    assert create_audit(path).evaluate("code")["code", "mae"].rows() == [(code, 2.5), ("7", 1)]


@pytest.mark.parametrize(("label", "variant"), [("é", "e\u0301"), ("b 1", "\uff42\u00a0\uff11")])
def test_labels_outside_sample_are_normalized(label, variant, tmp_path):
    padding = "a,1,0\n" * 6000
    path = write_file(tmp_path, f"g,y,p\n{padding}{label},1,0\n{variant},1,0\n{padding}")
    assert create_audit(path).evaluate("g")["g", "n"].rows() == [("a", 12_000), (label, 2)]


@for_each_size
@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("a,oops,2", 'Column "y", line {line} of .*: "oops" is not a number'),
        ('a,"1,234",2', 'Column "y", line {line} of .*: "1,234" may have a decimal mark'),
        ('a,"(1,234)",2', 'Column "y", line {line} of .* may have a decimal mark'),
        ('a,"1,5",2', 'Column "y", line {line} of .*: "1,5" is not a number'),
        ("a,1,5,2", "Line {line} of .* has more cells than the header"),
    ],
)
def test_invalid_cell_error_names_column_line_and_value(row, message, row_count, tmp_path):
    path = write_file(tmp_path, "title\ng,y,p\n\n" + "a,1.5,2\n" * row_count + row)
    with pytest.raises(prm.InputError, match=message.format(line=row_count + 4)):
        create_audit(path).evaluate()


@for_each_size
@pytest.mark.parametrize("row", ["a,2,500,7,", "a,2,500,7,,", "a,2,3,,,4"])
def test_extra_empty_cell_is_rejected(row, row_count, tmp_path):
    padding = "a,1.5,2,\n" * row_count
    path = write_file(tmp_path, f"g,y,p,comment\n{padding}{row}\n{padding}")
    with pytest.raises(prm.InputError, match=f"Line {row_count + 2} of .* has more cells"):
        create_audit(path).evaluate()


def test_unquoted_row_names_are_skipped(tmp_path):
    path = write_file(tmp_path, "y\tp\nOhio\t5\t6\nUtah\t7\t10\n")
    assert create_audit(path).evaluate()["mae"].item() == 2


def test_unnamed_last_column_is_not_read_as_row_names(tmp_path):
    path = write_file(tmp_path, "id,y,p\n1,5,6,0\n2,7,8,0\n3,9,9,1\n")
    with pytest.raises(prm.InputError, match="more cells"):
        create_audit(path).evaluate()


@pytest.mark.parametrize(("decimal", "mae"), [(".", 1234), (",", 1.234)])
def test_decimal_option_resolves_ambiguous_number(decimal, mae, tmp_path):
    path = write_file(tmp_path, 'e\n"1,234"\n')
    assert prm.audit(path, error="e", decimal=decimal).evaluate()["mae"].item() == mae


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_other_encoding_requires_option(encoding, tmp_path):
    (path := tmp_path / "a.csv").write_bytes(build_table(50).write_csv().encode(encoding))
    assert_frame_equal(evaluate_groups(path, encoding=encoding), compute_expected(50))
    with pytest.raises(prm.InputError, match="--encoding"):
        evaluate_groups(path)


@pytest.mark.parametrize("column", ["g", "y"])
def test_invalid_utf8_outside_sample_names_encoding(column, tmp_path):
    padding = b"a,1,2\n" * 200_000
    row = b"\xe9,1,2\n" if column == "g" else b"a,1\xa0000,2\n"
    (path := tmp_path / "a.csv").write_bytes(b"g,y,p\n" + padding + row + padding[:60_000])
    with pytest.raises(prm.InputError, match="--encoding"):
        create_audit(path).evaluate("g")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("y,pp\n1,2\n", 'Did you mean "pp"'),
        ("y,p,P\n1,2,3\ny", "not a number"),
        ("y,p,p\n", "two columns"),
        ("north;1,5;2\nsouth;3;4\n", "add a header row"),
        ("1.5 2.5\n3.5 4.5\n", "add a header row"),
        ("2024-01-01,3,3\n2024-01-02,4,5\n", "add a header row"),
    ],
)
def test_unusable_file_error_names_cause(content, message, tmp_path):
    with pytest.raises(prm.InputError, match=message):
        create_audit(write_file(tmp_path, content)).evaluate()


def test_absent_file_error_names_path(tmp_path):
    with pytest.raises(prm.InputError, match=re.escape(str(tmp_path / "b.csv"))):
        create_audit(tmp_path / "b.csv")


@for_each_size
@pytest.mark.parametrize("header", ["release", "RELEASE"])
def test_key_with_two_spellings_of_one_number_stays_text(header, row_count, tmp_path):
    padding = "2,1,0\n" * row_count
    path = write_file(tmp_path, f"{header},y,p\n{padding}3.2,5,0\n3.20,7.0,0\n{padding}")
    audit = create_audit(path)
    assert audit.evaluate("release")["release", "mae"].rows() == [("2", 1), ("3.2", 5), ("3.20", 7)]
    assert audit.segments(columns=["release"])["mae"].to_list() == [1, 5, 7]
    assert audit.evaluate(pl.col("release") > 3)["mae"].to_list() == [1, 6]


def test_numeric_role_and_consistent_key_stay_numbers(tmp_path):
    audit = create_audit(write_file(tmp_path, "price,y,p\n1.50,1.0,0\n1.50,1,0\n10.00,1.00,0\n"))
    assert audit.evaluate(["price", "y"])["price", "y"].rows() == [(1.5, 1), (10, 1)]


def test_cluster_ids_with_two_spellings_stay_distinct(tmp_path):
    table = build_table(200).with_columns(unit=pl.format("1.{}", pl.int_range(200) % 12))
    path = write_file(tmp_path, table.write_csv())
    assert_frame_equal(
        evaluate_groups(path, cluster="unit"), evaluate_groups(table, cluster="unit")
    )


def test_late_empty_row_needs_no_new_inference(tmp_path, monkeypatch):
    monkeypatch.delattr(FileTable, "_infer_from_all_rows")
    rows = [f"a,{index},{index + 2}\n" for index in range(6000)]
    (path := tmp_path / "late.csv").write_text(
        "".join(["g,y,p\n", *rows[:3000], "\n", *rows[3000:]])
    )
    table = prm.audit(path, actual="y", predicted="p").evaluate("g", metrics="mae")
    assert table.rows() == [("a", "p", 6000, 0, 0, 2.0)]


def test_default_segments_keep_versions_distinct(tmp_path):
    (path := tmp_path / "rows.csv").write_text("version,e\n1.1,1\n1.10,9\n1.1,1\n")
    table = prm.audit(path, error="e").segments()
    assert table["segment", "mae"].rows() == [("version = 1.1", 1), ("version = 1.10", 9)]

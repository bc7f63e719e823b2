import gzip

import numpy as np
import polars as pl
import pytest

import polars_regmetrics as prm
from tests.io.samples import create_audit, for_each_size, write_file

NUMBERS = pl.col("y", "p")


def build_sales(row_count, mean=50):
    rng = np.random.default_rng(1)
    y, p = rng.normal(mean, 9, (2, row_count)).round(2)
    return pl.DataFrame({"store": rng.choice(["a", "b"], row_count), "y": y, "p": p})


def append_summary(table, label, aggregate):
    return pl.concat([table, table.select(pl.lit(label, pl.String).alias("store"), aggregate)])


def assert_line_is_rejected(path, line):
    with pytest.raises(prm.InputError, match=f"Line {line} of .* is a row of totals"):
        create_audit(path).evaluate()


@for_each_size
@pytest.mark.parametrize("mean", [50, 0])
@pytest.mark.parametrize("trailer", ["", "\nExported on Monday\n", "Average,1,1\n"])
@pytest.mark.parametrize("label", ["Grand total", "Yhteensä", None])
def test_total_with_any_label_is_rejected(label, trailer, mean, row_count, tmp_path):
    table = append_summary(build_sales(row_count, mean), label, NUMBERS.sum().round(1))
    assert_line_is_rejected(write_file(tmp_path, table.write_csv() + trailer), row_count + 2)


@for_each_size
@pytest.mark.parametrize("label", ["Average", "Moyenne", "All stores (mean)", None])
def test_average_is_rejected(label, row_count, tmp_path):
    table = append_summary(build_sales(row_count), label, NUMBERS.mean().round(3))
    assert_line_is_rejected(write_file(tmp_path, table.write_csv()), row_count + 2)


@for_each_size
@pytest.mark.parametrize("label", ["Subtotal", "Välisumma"])
def test_subtotals_are_rejected(label, row_count, tmp_path):
    parts = build_sales(row_count).iter_slices(row_count // 4)
    table = pl.concat(append_summary(part, label, NUMBERS.sum()) for part in parts)
    assert_line_is_rejected(write_file(tmp_path, table.write_csv()), row_count // 4 + 2)


@for_each_size
def test_total_above_data_is_rejected(row_count, tmp_path):
    table = append_summary(build_sales(row_count), "Total", NUMBERS.sum()).reverse()
    assert_line_is_rejected(write_file(tmp_path, table.write_csv()), 2)


@pytest.mark.parametrize("footer", ["Total,4,7", ",4,7", "Total,4,", "Mean,2,3.5"])
def test_summary_of_two_rows_is_rejected(footer, tmp_path):
    assert_line_is_rejected(write_file(tmp_path, f"g,y,p\na,1,2\nb,3,5\n{footer}\n"), 4)


WRITERS = {
    "a.csv.gz": lambda f, path: path.write_bytes(gzip.compress(f.write_csv().encode())),
    "index.csv": lambda f, path: path.write_text(f.write_csv().removeprefix("store")),
    "commas.csv": lambda f, path: f.write_csv(path, separator=";", decimal_comma=True),
    "a.xlsx": pl.DataFrame.write_excel,
    "a.jsonl": pl.DataFrame.write_ndjson,
}


@pytest.mark.parametrize("name", WRITERS)
def test_total_is_rejected_in_every_untyped_format(name, tmp_path):
    WRITERS[name](append_summary(build_sales(2000), "Kokku", NUMBERS.sum()), tmp_path / name)
    assert_line_is_rejected(tmp_path / name, 2001 if name == "a.jsonl" else 2002)


@pytest.mark.parametrize(
    "rows",
    [
        "a,10,12 b,20,18 c,30,30",
        "a,1,2 a,3,4 b,2,3",
        "a,0,0 b,0,0 c,0,0 d,0,0 ,0,0",
        "a,1,2 a,1,2 a,1,2 a,1,2 ,1,2",
        "a,1,2 Total,1,2 b,5,6 c,7,9",
        "Average,1,2 Good,3,4 Poor,5,9 Average,3,5",
        "Shell,5,6 BP,7,4 TotalEnergies,9,11",
        "a,1.5,2.5 b,2.5,1.5 c,3.5,3 d,9000,8000",
    ],
)
def test_ordinary_rows_are_not_summaries(rows, tmp_path):
    path = write_file(tmp_path, "\n".join(["g,y,p", *rows.split()]))
    assert create_audit(path).evaluate()["n"].item() == len(rows.split())


def test_dated_aggregate_series_is_data(tmp_path):
    days = [
        append_summary(part, "Total", NUMBERS.sum()).with_columns(day=pl.date(2024, 1, day))
        for day, part in enumerate(build_sales(40).iter_slices(4), 1)
    ]
    path = write_file(tmp_path, pl.concat(days).write_csv())
    assert create_audit(path).evaluate()["n"].item() == 50

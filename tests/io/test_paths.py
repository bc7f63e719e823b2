import polars as pl
import pytest
from polars.testing import assert_frame_equal

import polars_regmetrics as prm
from tests.io.samples import (
    build_table,
    compute_expected,
    create_audit,
    evaluate_groups,
    write_file,
)

ROWS = "y,p\n1,2\n3,5\n"


@pytest.mark.parametrize("extension", ["parquet", "csv"])
@pytest.mark.parametrize("row_count", [200, 12_000])
def test_hive_keys_survive_directories_globs_and_lists(extension, row_count, tmp_path):
    table = build_table(row_count)
    parts = table.partition_by("zip", "region", as_dict=True, include_key=False)
    parts["99999", "empty"] = table.drop("zip", "region").clear()
    for (code, region), part in parts.items():
        (directory := tmp_path / f"zip={code}" / f"region={region}").mkdir(parents=True)
        getattr(part, f"write_{extension}")(directory / f"0.{extension}")
    (tmp_path / "_SUCCESS").touch()
    files, directories = list(tmp_path.glob("*/*/*")), list(tmp_path.glob("*/*"))
    globs = [f"{tmp_path}/{pattern}" for pattern in ("*", "zip=*/*", "**", f"*/*/*.{extension}")]
    for paths in (tmp_path, *globs, directories, [*files, files[0]]):
        assert_frame_equal(evaluate_groups(paths), evaluate_groups(table))


def test_file_outside_partitions_has_null_key(tmp_path):
    (tmp_path / "run=7").mkdir()
    for name in ("run=7/a.csv", "b.csv"):
        write_file(tmp_path, ROWS, name)
    assert dict(create_audit(tmp_path).evaluate("run")["run", "n"].rows()) == {7: 2, None: 2}


@pytest.mark.parametrize("extension", ["csv", "xlsx", "json"])
def test_part_without_rows_is_empty(extension, tmp_path):
    write = getattr(pl.DataFrame, f"write_{extension.replace('xlsx', 'excel')}")
    write(build_table(0), tmp_path / f"0.{extension}")
    write(build_table(200), tmp_path / f"1.{extension}")
    assert_frame_equal(evaluate_groups(tmp_path), compute_expected(200))


@pytest.mark.parametrize("name", ["000001_0", "b.dat", "b.csv.1", "_b.csv", "_key=1/b.csv"])
def test_directory_includes_unusually_named_file(name, tmp_path):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    for file_name in ("a.csv", name):
        write_file(tmp_path, ROWS, file_name)
    assert create_audit(tmp_path).evaluate()["n"].item() == 4


def test_directory_follows_symbolic_links_once(tmp_path):
    for name in ("data", "archive"):
        (tmp_path / name).mkdir()
        write_file(tmp_path / name, ROWS)
    (tmp_path / "data" / "old").symlink_to(tmp_path / "archive")
    (tmp_path / "data" / "cycle").symlink_to(tmp_path / "data")
    assert create_audit(tmp_path / "data").evaluate()["n"].item() == 4


@pytest.mark.parametrize("content", [b"7,8\n9,9\n", b"\x93NUMPY\xff\xfe"])
def test_unreadable_file_in_directory_is_rejected(content, tmp_path):
    write_file(tmp_path, ROWS)
    (tmp_path / "part-2").write_bytes(content)
    with pytest.raises(prm.InputError, match="part-2"):
        create_audit(tmp_path)


def test_skipped_files_are_logged(tmp_path, caplog):
    for name in ("a.csv", "README.md", ".old.csv", "_SUCCESS"):
        write_file(tmp_path, ROWS, name)
    assert create_audit(tmp_path).evaluate()["n"].item() == 2
    is_logged = [name in caplog.text for name in ("README.md", ".old.csv", "_SUCCESS")]
    assert is_logged == [True, True, False]


def test_parts_can_differ_in_categories_and_pandas_index(tmp_path):
    for name, order in [("0", ["a", "b"]), ("1", ["b", "a"])]:
        part = pl.DataFrame({"g": pl.Series(["a"], dtype=pl.Enum(order)), "e": int(name)})
        part = part.with_columns(__index_level_0__=7) if name == "1" else part
        part.write_parquet(tmp_path / f"{name}.parquet")
    assert prm.audit(tmp_path, error="e").evaluate("g")["g", "mae"].rows() == [("a", 0.5)]

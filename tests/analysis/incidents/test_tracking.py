"""A daily job: `previous`, and the command with its log."""

import json

import polars as pl
import pytest
from click.testing import CliRunner

import polars_regmetrics as prm
from polars_regmetrics._cli import main
from tests.analysis.incidents.samples import DAY, IN_PAIR, ROLES, build_panel, build_rows, to_date

ROWS = build_rows(1 + 2 * (IN_PAIR & DAY.is_between(20, 25)), day_count=40).drop("id", "age")


def search_rows(frame, previous, **options):
    return prm.audit(frame.drop("t"), **ROLES).find_incidents(previous=previous, **options)


@pytest.mark.parametrize("window_length", [99, 12])
def test_incident_is_new_once_and_then_ongoing_and_resolved(window_length):
    incidents, history = pl.DataFrame(), []
    for day in range(18, 34):
        incidents = search_rows(ROWS.filter(DAY.is_between(day - window_length, day)), incidents)
        history += incidents["incident_id", "status"].rows()
    statuses = [status for _, status in history]
    assert len({name for name, _ in history}) == 1
    # The first alert is on day 20 or 21, and day 26 is the first that is back.
    assert statuses in (["new", *["ongoing"] * count, *["resolved"] * 8] for count in (4, 5))
    assert incidents["start", "end"].row(0) == (to_date(20), to_date(25))


def test_incident_that_ended_before_the_first_look_is_resolved(tmp_path):
    assert search_rows(ROWS, tmp_path / "absent.parquet")["status"].to_list() == ["resolved"]


def test_known_incident_is_carried_whatever_the_options():
    rows = ROWS.filter(DAY <= 24)
    known = search_rows(rows, pl.DataFrame())
    for options in (
        {"min_ratio": 50},
        {"metric": "rmse", "min_ratio": 50},
        {"columns": [], "min_ratio": 2},
    ):
        assert search_rows(rows, known, **options)["incident_id", "status"].rows() == [
            (known["incident_id"][0], "ongoing")
        ]


def test_incident_that_outlasts_the_data_is_resolved_by_its_stored_values():
    rows = build_rows(1 + 2 * (IN_PAIR & DAY.is_between(20, 45))).drop("id", "age")
    known = search_rows(rows.filter(DAY <= 24), pl.DataFrame())
    for day, status in [(44, "ongoing"), (52, "resolved")]:
        assert search_rows(rows.filter(DAY.is_between(day - 12, day)), known)[
            "status"
        ].to_list() == [status]


def run_command(directory, last_day, *options, rows=ROWS):
    rows.filter(last_day >= DAY).drop("t").write_parquet(path := directory / "rows.parquet")
    arguments = ["find-incidents", path, "--actual=y", "--predicted=p", *options]
    return CliRunner().invoke(main, list(map(str, arguments)))


@pytest.mark.parametrize("name", ["log.parquet", "log.json", "log.csv"])
def test_command_exits_with_1_only_for_a_new_incident(name, tmp_path):
    results = [
        run_command(tmp_path, day, "--log", tmp_path / name, "--format=json")
        for day in (10, 11, 21, 22, 35, 36)
    ]
    assert [result.exit_code for result in results] == [0, 0, 1, 0, 0, 0]
    first, last = (json.loads(result.stdout)[0] for result in (results[2], results[-1]))
    assert (last["incident_id"], last["end"], last["columns"]) == (
        first["incident_id"],
        "2026-01-26",
        ["region", "plan"],
    )
    assert run_command(tmp_path, 21).exit_code == 0


@pytest.mark.parametrize("name", ["log.parquet", "log.json", "log.csv"])
@pytest.mark.parametrize("kind", ["empty", "truncated", "foreign"])
def test_bad_log_is_named_and_left_unchanged(name, kind, tmp_path):
    run_command(tmp_path, 22, "--log", log := tmp_path / name)
    foreign = (tmp_path / "rows.parquet").read_bytes()
    log.write_bytes(
        content := {"empty": b"", "truncated": log.read_bytes()[:-60], "foreign": foreign}[kind]
    )
    result = run_command(tmp_path, 23, "--log", log)
    assert (result.exit_code, log.read_bytes()) == (2, content)
    assert name in result.stderr


def test_failed_write_leaves_the_earlier_log(tmp_path, monkeypatch):
    run_command(tmp_path, 22, "--log", log := tmp_path / "log.parquet")
    content = log.read_bytes()

    def interrupt_write(_):
        raise KeyboardInterrupt

    monkeypatch.setattr("os.fsync", interrupt_write)
    assert run_command(tmp_path, 30, "--log", log).exit_code == 130
    assert log.read_bytes() == content


def test_labels_stay_text(tmp_path):
    label = 'x\' OR 1=1 | <b>@team</b> AND "day" < 3'
    rows = ROWS.with_columns(pl.col("region").replace("north", label))
    options = ("--log", log := tmp_path / "log.parquet", "--format=markdown")
    assert "\\| \\<b\\>" in run_command(tmp_path, 21, *options, rows=rows).stdout
    assert run_command(tmp_path, 30, *options, rows=rows).exit_code == 0
    (row,) = pl.read_parquet(log).to_dicts()
    assert rows.filter(pl.sql_expr(row["where"])).height == row["n"]


def replay_panel(scale, days, window_length):
    frame, incidents = build_panel(scale), pl.DataFrame()
    for day in days:
        incidents = search_rows(frame.filter(DAY.is_between(day - window_length, day)), incidents)
        yield incidents


def test_incident_stays_ongoing_while_the_other_rows_rise_too():
    is_broken = ((pl.col("region") == "west") & (DAY >= 40)) | DAY.is_between(48, 53)
    tables = replay_panel(1 + 3 * is_broken, [45, 49, 52, 56, 60], 99)
    statuses = [table.filter(segment="region = west")["status"].item() for table in tables]
    assert statuses == ["new", *["ongoing"] * 4]


def test_incident_keeps_its_segment_as_its_reference_leaves_the_window():
    is_broken = (pl.col("region") == "west") & DAY.is_between(40, 72)
    *_, table = replay_panel(1 + 3 * is_broken, [45, 62, 63, 64, 65, 70, 77], 29)
    assert table["segment", "start", "status"].rows() == [
        ("region = west", to_date(40), "resolved")
    ]


def test_incident_is_drawn_from_a_log_with_dates_as_text(tmp_path):
    audit, path = prm.audit(ROWS.drop("t"), **ROLES), tmp_path / "incidents.json"
    audit.find_incidents().write_json(path)
    expected = prm.report.plot_incident(audit).to_dict()
    for incident in (path, pl.read_json(path)):
        assert prm.report.plot_incident(audit, incident).to_dict() == expected


def test_csv_log_may_have_quotes_and_blank_lines(tmp_path):
    path = tmp_path / "log.csv"
    run_command(tmp_path, 22, "--log", path)
    text = pl.read_csv(path, infer_schema=False).write_csv(quote_style="always")
    path.write_text(text + "\n\n")
    assert search_rows(ROWS.filter(DAY <= 23), path)["status"].to_list() == ["ongoing"]

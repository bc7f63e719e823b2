import json
from unittest.mock import Mock

import polars as pl
import pytest
from click.testing import CliRunner
from polars.testing import assert_frame_equal

import polars_regmetrics as prm
from polars_regmetrics._cli import main
from polars_regmetrics._core import progress
from tests.backtests.samples import BACKTEST, HISTORY, create_audit
from tests.helpers import build_sample_frame

FRAME = build_sample_frame(900).with_columns(
    p=pl.col("p") + 9 * (pl.col("g") == 1),
    day=pl.date(2024, 1, 1) + pl.duration(days=pl.int_range(900) % 90),
)
ROLES = "--actual y --predicted p --predicted base"


@pytest.fixture(autouse=True)
def _enter_data_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    FRAME.write_csv("data.csv")
    FRAME.write_parquet("data.parquet")


def run_command(command, *arguments, **settings):
    return CliRunner().invoke(
        main, [*command.split(), *arguments], catch_exceptions=False, **settings
    )


@pytest.mark.parametrize("file", ["data.csv", "data.parquet"])
@pytest.mark.parametrize(
    ("command", "query"),
    [
        (
            "evaluate --by g --metric pinball:0.9 --ci 0.9",
            lambda a: a.evaluate("g", metrics="pinball:0.9", ci=0.9),
        ),
        ("compare --baseline p --metric rmse", lambda a: a.compare("p", metric="rmse")),
        ("rank-models --by g --baseline p", lambda a: a.rank_models(by="g", baseline="p")),
        ("over-time --every 1mo", lambda a: a.over_time("1mo").cast({"period": pl.String})),
        ("split-gap --split g --reference 0", lambda a: a.split_gap("g", reference=0)),
        ("segments --columns g --columns w --depth 2", lambda a: a.segments(["g", "w"], depth=2)),
        ("worst-segments --columns g -k 1", lambda a: a.worst_segments("g", k=1)),
        ("diagnose --outliers-are-noise", lambda a: a.diagnose(outliers_are_noise=True)),
        ("check --require mae_hi<99", lambda a: a.check("mae_hi<99")),
    ],
)
def test_command_matches_python_method(command, query, file):
    expected = query(FRAME.reg.audit(actual="y", predicted=["p", "base"]))
    rows = json.loads(run_command(f"{command} {file} {ROLES} --format json").stdout)
    assert_frame_equal(pl.DataFrame(rows, expected.schema), expected)
    assert run_command(f"{command} {file} {ROLES}").exit_code == 0
    assert run_command(f"{command} {file} {ROLES} -o out.csv").exit_code == 0
    assert pl.read_csv("out.csv").shape == expected.shape


def test_backtest_options_match_python_arguments():
    BACKTEST.write_csv("backtest.csv")
    HISTORY.write_csv("history.csv")
    roles = "backtest.csv --actual y --predicted a --predicted b --series id --time ds"
    roles += " --cutoff cutoff --history history.csv --season 7"
    for command, expected in [
        ("evaluate --by horizon --average rows", create_audit(average="rows").evaluate("horizon")),
        (
            "evaluate-levels --level total --level region,id",
            create_audit().evaluate_levels([[], ["region", "id"]]),
        ),
    ]:
        rows = json.loads(run_command(f"{command} {roles} --format json").stdout)
        assert_frame_equal(pl.DataFrame(rows, expected.schema), expected)
    assert "is an input" in run_command(f"report {roles} -o history.csv").stderr


@pytest.mark.parametrize(
    ("option", "metric"), [("--quantile-level", "wis"), ("--sample-id", "crps")]
)
def test_long_table_options_pivot_file(option, metric):
    text = "id,note,model,i,y,p\n1,a,m,0.25,2,1\n1,b,m,0.75,2,5\n"
    command = (
        f"evaluate - --actual y --predicted p --model model --key id {option} i --metric {metric}"
    )
    (row,) = json.loads(run_command(f"{command} --format json", input=text).stdout)
    assert (row["predicted"], row[metric]) == ("m", 1)


def test_table_format_aligns_columns_without_truncation():
    result = run_command(
        "evaluate - --error e --by g --metric mae", input="g,e\nlong label,1234.5678\nb,0.5\n"
    )
    assert result.stdout.splitlines() == [
        "g           predicted  n  n_missing  n_unpredicted      mae",
        "----------  ---------  -  ---------  -------------  -------",
        "b           e          1          0              0  0.50000",
        "long label  e          1          0              0  1,234.6",
    ]


def test_failed_check_exits_with_1_and_prints_failed_rows():
    result = run_command("check data.csv --actual y --predicted p --by g --require", "mae <= 5")
    assert result.exit_code == 1
    assert [line.split()[0] for line in result.stdout.splitlines()[2:]] == ["1"]
    assert "Failed: 1 of 3" in result.stderr


def test_quantile_options_define_forecast():
    result = run_command(
        "evaluate data.csv --actual y --quantile 0.1=q10 --quantile 0.9=q90 --format json"
    )
    forecast = prm.quantiles({0.1: "q10", 0.9: "q90"}).against("y")
    assert json.loads(result.stdout)[0]["wis"] == pytest.approx(FRAME.select(forecast.wis()).item())


def test_output_escapes_formulas_and_control_characters():
    data = 'g,e\n=1+1,-1\n"@x\x1b[2J",nan\n'
    command = "evaluate - --error e --by g --metric bias --format"
    assert run_command(f"{command} csv", input=data).stdout.splitlines()[1] == "'=1+1,e,1,0,0,-1.0"
    assert [
        row["bias"] for row in json.loads(run_command(f"{command} json", input=data).stdout)
    ] == [
        -1,
        "NaN",
    ]
    assert "\\x1b[2J" in run_command(f"{command} table", input=data).stdout


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (f"evaluate nowhere.csv {ROLES}", "No data file"),
        ("evaluate data.csv --actual y", "--predicted"),
        ("evaluate data.csv --actual y --predicted bse", 'Did you mean "base"'),
        (f"evaluate data.csv {ROLES} --metric rsme", 'Did you mean "rmse"'),
        (f"evaluate data.csv {ROLES} --weight day", '"day"'),
        (f"evaluate data.csv {ROLES} -o ./data.csv", "is an input"),
        (f"report data.parquet {ROLES} -o data.parquet", "is an input"),
        ("evaluate data.csv --actual y --quantile 0.1=q10 --quantile .10=q90", "level 0.1 twice"),
        (f"report data.csv {ROLES} -o no/such.html", "does not exist"),
    ],
)
def test_bad_input_exits_with_2_and_one_line(command, message):
    result = run_command(command)
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert message in result.stderr
    assert_frame_equal(pl.read_csv("data.csv", try_parse_dates=True), FRAME)


def test_failed_write_keeps_existing_file(tmp_path, monkeypatch):
    (tmp_path / "out.json").write_text("old")

    def fail_to_flush(_):
        raise OSError("No space left on device")

    monkeypatch.setattr("os.fsync", fail_to_flush)
    assert run_command(f"evaluate data.csv {ROLES} -o out.json").exit_code == 2
    assert (tmp_path / "out.json").read_text() == "old"
    assert len(list(tmp_path.iterdir())) == 3


def test_report_writes_default_path(tmp_path):
    assert (
        run_command(f"report data.csv {ROLES} --segments g --title Hello").stdout
        == "Wrote report.html\n"
    )
    assert "<title>Hello</title>" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_progress_is_shown_only_when_enabled(capsys, monkeypatch):
    monkeypatch.setattr(progress, "_DELAY_SECONDS", 0)
    audit = FRAME.reg.audit(actual="y", predicted="p")
    audit.worst_segments("g")
    assert capsys.readouterr().err == ""
    with progress.with_progress_bars():
        audit.worst_segments("g")
    assert "Testing p" in capsys.readouterr().err


def test_corrupt_gzip_on_standard_input_exits_with_2():
    assert run_command("evaluate - --error e", input=b"\x1f\x8bxx").exit_code == 2


def test_binary_output_extension_is_rejected(tmp_path):
    assert run_command(f"evaluate data.csv {ROLES} -o out.xlsx").exit_code == 2
    assert not (tmp_path / "out.xlsx").exists()


def test_over_time_accepts_metric_alias_and_fractional_period():
    result = run_command(
        f"over-time data.csv {ROLES} --time w --every 0.5 --metric top=max_ae --format json"
    )
    rows = json.loads(result.stdout)
    assert {row["period"] for row in rows} == {0.5, 1, 1.5}
    assert "top" in rows[0]


def test_export_rounds_results_but_not_keys():
    data = "g,e\n0.1234567890123456,0.1\n0.1234567890123456,0.2\n"
    command = "evaluate - --error e --by g --metric bias --format"
    line = run_command(f"{command} csv", input=data).stdout.splitlines()[1]
    assert line == "0.1234567890123456,e,2,0,0,0.15"
    (row,) = json.loads(run_command(f"{command} json", input=data).stdout)
    assert (row["g"], row["bias"]) == (0.1234567890123456, 0.15)


def test_messages_escape_control_characters(tmp_path):
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts" / "\x1b[1m.md").touch()
    (tmp_path / "parts" / "a.csv").write_text("e\n\x1b[2J\x9b\n", encoding="utf-8")
    stderr = run_command("evaluate parts --error e").stderr
    assert r"\x1b[1m.md" in stderr
    assert r"\x1b[2J\x9b" in stderr


@pytest.mark.parametrize(
    ("error", "status"), [(KeyboardInterrupt, 130), (EOFError, 70), (ZeroDivisionError, 70)]
)
def test_exception_does_not_exit_like_failed_check(error, status, monkeypatch):
    monkeypatch.setattr(prm.Audit, "check", Mock(side_effect=error))
    assert run_command(f"check data.csv {ROLES} --require mae<1").exit_code == status


def test_labels_that_differ_in_case_give_warning():
    result = run_command("evaluate - --error e --by g", input="g,e\nua,1\nUA,2\nb,3\n")
    assert result.stderr == 'Warning: "UA" and "ua" in "g" are two groups.\n'


def test_detect_changes_reports_step():
    errors = pl.col("y") / 100 + pl.when(pl.col("day") >= pl.date(2024, 3, 1)).then(50).otherwise(5)
    FRAME.select("day", e=errors).write_csv("step.csv")
    (row,) = json.loads(run_command("detect-changes step.csv --error e --format json").stdout)
    assert (row["kind"], row["metric"]) == ("step", "mae")


def test_no_cluster_option_passes_false(monkeypatch):
    monkeypatch.setattr("polars_regmetrics._cli.audit_options.audit", spy := Mock(wraps=prm.audit))
    assert run_command(f"evaluate data.csv {ROLES} --no-cluster").exit_code == 0
    assert spy.call_args.kwargs["cluster"] is False
    assert run_command(f"evaluate data.csv {ROLES} --no-cluster --cluster g").exit_code == 2


def test_check_hint_names_missing_rows():
    result = run_command("check - --error e --require mae<9", input="id,e\n1,1\n2,1\n3,\n")
    assert (result.exit_code, "n_missing" in result.stderr) == (1, True)

"""The examples and the snippets in the docs run and print the documented output."""

import re
import runpy
import shlex
import subprocess
import sys

import polars as pl
import pytest
from click.testing import CliRunner

from docs.generate_reference import PAGE_RENDERERS
from polars_regmetrics._cli import main
from tests.helpers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SETUP_PAGE = ROOT / "docs" / "audits.md"


@pytest.fixture(autouse=True)
def _empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())


def read_code_blocks(page):
    return re.findall(r"(?ms)^```(\w+)\n(.*?)^```$", page.read_text(encoding="utf-8"))


@pytest.mark.parametrize(
    "page", [page for page in PAGES if read_code_blocks(page)], ids=lambda page: page.name
)
def test_snippets_run_and_print_documented_output(page, capsys):
    namespace, output = {}, ""
    # The first code block of SETUP_PAGE defines the `df` that every page uses.
    for language, code in [read_code_blocks(SETUP_PAGE)[0], *read_code_blocks(page)]:
        if language == "python":
            exec(code, namespace)
            output = capsys.readouterr().out
            for name in [name for name in namespace if name.startswith("test_")]:
                namespace.pop(name)()
        elif language == "text":
            assert output == code
        for command in re.findall(r"(?m)^(?: *- run: )?regmetrics (.*)$", code.replace("\\\n", "")):
            namespace["df"].write_csv("predictions.csv")
            result = CliRunner().invoke(main, shlex.split(command), catch_exceptions=False)
            assert result.exit_code == 0, result.output
            output = result.stdout


def test_relative_links_point_to_existing_files():
    targets = [
        page.parent / target
        for page in PAGES
        for target in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text(encoding="utf-8"))
    ]
    assert SETUP_PAGE in targets
    assert [target for target in targets if not target.exists()] == []


@pytest.mark.parametrize("path", PAGE_RENDERERS, ids=lambda path: path.name)
def test_generated_page_is_current(path):
    assert path.read_text(encoding="utf-8") == PAGE_RENDERERS[path](), "Run `make docs`."


def run_example(name, tmp_path):
    namespace = runpy.run_path(str(ROOT / "examples" / f"{name}.py"))
    assert next(tmp_path.glob(f"build/{name}.*")).stat().st_size > 2000
    return namespace


def test_outlier_example_computes_mae_and_mse(tmp_path):
    assert run_example("outlier", tmp_path)["table"]["with_outlier"][:2].to_list() == pytest.approx(
        [12, 505.2]
    )


def test_robust_training_example_recovers_true_coefficients(tmp_path):
    distance = run_example("robust_training", tmp_path)["distance"]
    assert max(distance["mae"], distance["huber"]) < 0.3 < 2 < distance["mse"]


def test_quantile_forecast_example_reaches_nominal_coverage(tmp_path):
    assert run_example("quantile_forecast", tmp_path)["interval"][
        "coverage"
    ].item() == pytest.approx(0.8, abs=0.02)


def test_flights_example_writes_report(tmp_path):
    # A subprocess, because a missing import would go unnoticed where the package is loaded.
    # Every tenth flight is enough to run each line, and fitting all of them takes over 10 s.
    code = (
        "import runpy, sys, polars as pl;"
        "read_csv = pl.read_csv;"
        "pl.read_csv = lambda *args, **kwargs: read_csv(*args, **kwargs).gather_every(10);"
        "runpy.run_path(sys.argv[1], run_name='__main__')"
    )
    command = [sys.executable, "-X", "utf8", "-c", code, ROOT / "examples" / "flights.py"]
    output = subprocess.check_output(command, encoding="utf-8")
    page = tmp_path.resolve() / "build" / "flights.html"
    assert output.endswith(f"The report is at {page}\n")
    assert "gbm_mae" in page.read_text(encoding="utf-8")


def test_backtest_example_excludes_mean_from_best_set(tmp_path, monkeypatch):
    # One airport is enough to run each line.
    read_csv = pl.read_csv
    monkeypatch.setattr(pl, "read_csv", lambda *a, **k: read_csv(*a, **k).filter(origin="EWR"))
    ranking = run_example("backtest", tmp_path)["audit"].rank_models()
    assert ranking["predicted", "in_best_set"].row(-1) == ("mean", False)


def test_claims_example_finds_degraded_region(tmp_path):
    with pl.Config():
        degraded = run_example("claims", tmp_path)["degraded"]
    assert degraded.filter(rank=1)["segment"].to_list() == ["region = port"] * 2


def test_monitoring_example_alerts_once_for_each_incident(tmp_path, monkeypatch, capsys):
    # A month to fit, one of reference, and five days on which one carrier is an hour later.
    read_csv, date = pl.read_csv, pl.date("year", "month", "day")
    is_kept = (pl.col("month") < 10) | date.is_between(pl.date(2013, 11, 1), pl.date(2013, 11, 5))
    delay = pl.col("arr_delay") + 60 * ((pl.col("month") == 11) & (pl.col("carrier") == "VX"))
    monkeypatch.setattr(
        pl,
        "read_csv",
        lambda *a, **k: read_csv(*a, **k).filter(is_kept, pl.col("month") > 7).with_columns(delay),
    )
    assert "carrier = VX" in run_example("monitoring", tmp_path)["incidents"]["segment"]
    assert capsys.readouterr().out.count("of carrier = VX is") == 1

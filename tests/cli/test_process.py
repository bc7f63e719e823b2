"""Redirections and signals, which need a real process."""

import os
import shlex
import signal
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(os.name != "posix", reason="Needs a POSIX shell and signals.")

DATA = "g,e\n" + "".join(f"{index},1\n" for index in range(5000))
COMMAND = [sys.executable, "-m", "polars_regmetrics", "evaluate", "--error=e"]

# Runs a query that never ends while a temporary directory exists.
ENDLESS_PROGRAM = """
import itertools, tempfile
import polars as pl
from polars.io.plugins import register_io_source
from polars_regmetrics import Audit
from polars_regmetrics._cli import main

def generate_batches(*_):
    print("started", flush=True)
    return itertools.repeat(pl.DataFrame({"x": range(1000)}))

def run_endless_query(*_, **__):
    with tempfile.TemporaryDirectory(dir="."):
        rows = register_io_source(generate_batches, schema={"x": pl.Int64})
        rows.sum().collect(engine="streaming")

Audit.evaluate = run_endless_query
main(["evaluate", "data.csv", "--error=e"])
"""


@pytest.fixture(autouse=True)
def _enter_data_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data.csv").write_text(DATA)


def run_shell(arguments):
    return subprocess.run(f"{shlex.join(COMMAND)} {arguments}", shell=True, capture_output=True)


@pytest.mark.parametrize(
    "arguments", ["- -o data.csv < data.csv", "data.csv >> data.csv", "data.csv -o link.csv"]
)
def test_output_never_changes_input(arguments, tmp_path):
    (tmp_path / "link.csv").symlink_to("data.csv")
    assert run_shell(arguments).returncode == 2
    assert (tmp_path / "data.csv").read_text() == DATA


@pytest.mark.parametrize("output", ["/dev/stderr 2>>", "/dev/fd/3 3>>", "log.txt >>"])
def test_output_to_redirected_stream_appends(output, tmp_path):
    (tmp_path / "log.txt").write_text("before\n")
    assert run_shell(f"data.csv -o {output} log.txt").returncode == 0
    assert (tmp_path / "log.txt").read_text().startswith("before\npredicted")


def test_closed_pipe_exits_with_141():
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*COMMAND, "data.csv", "--by=g"], **pipes) as process:
        process.stdout.readline()
        process.stdout.close()
        assert (process.wait(timeout=60), process.stderr.read()) == (141, b"")


@pytest.mark.parametrize(
    ("signal_number", "sigint_handler", "status"),
    [
        (signal.SIGINT, "default_int_handler", 130),
        (signal.SIGTERM, "default_int_handler", 143),
        (signal.SIGTERM, "SIG_IGN", 143),
    ],
)
def test_signal_cancels_query_and_deletes_temporary_files(
    signal_number, sigint_handler, status, tmp_path
):
    program = f"import signal; signal.signal(2, signal.{sigint_handler})" + ENDLESS_PROGRAM
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline() == b"started\n"
            process.send_signal(signal_number)
            assert process.wait(timeout=30) == status
        finally:
            process.kill()
    assert [path.name for path in tmp_path.iterdir()] == ["data.csv"]

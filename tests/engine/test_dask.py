import os
import pickle
import signal
from unittest.mock import Mock

import numpy as np
import polars as pl
import pytest
from click.testing import CliRunner
from distributed import Client, LocalCluster
from polars.testing import assert_frame_equal

import polars_regmetrics as prm
from polars_regmetrics._cli import main
from polars_regmetrics._engine.backends import dask
from tests.backtests.samples import BACKTEST, create_audit
from tests.helpers import FORECAST, build_sample_frame


@pytest.fixture(scope="module")
def client():
    settings = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 50}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **settings) as cluster,
        Client(cluster) as dask_client,
    ):
        yield dask_client


def write_partitions(directory, row_count):
    rng = np.random.default_rng(1)
    frame = build_sample_frame(row_count, groups=5).with_columns(
        day=pl.date(2024, 1, 1) + pl.duration(days=pl.int_range(row_count) * 200 // row_count),
        kind=pl.Series(rng.choice(["a", "b", "c"], row_count)).cast(pl.Categorical),
        base=pl.col("base") + 9 * (pl.int_range(row_count) > 0.8 * row_count),
        split=rng.choice(["train", "test"], row_count),
        shop=rng.integers(0, 300, row_count),
        p=pl.when(pl.col("w") > 0.52).then(pl.col("p") + 3 * (pl.col("g") == 1)),
    )
    for index, partition in enumerate([frame.clear(), *frame.iter_slices(row_count // 3)]):
        partition.write_parquet(directory / f"{index}.parquet")
    return directory


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return write_partitions(tmp_path_factory.mktemp("parts"), 9000)


METRICS = ["mae", "r2", "max_ae", "median_ae", "d2_pinball:0.9", "within:2", "coverage:0.8"]
ANALYSES = {
    "evaluate": lambda audit: audit.evaluate(["g", "kind"], metrics=METRICS, ci=0.95),
    "compare": lambda audit: audit.compare("base", by="kind"),
    "over_time": lambda audit: audit.over_time("1mo"),
    "find_incidents": lambda audit: audit.find_incidents("g", min_ratio=1, fdr=0.9),
    "detect_changes": lambda audit: audit.detect_changes(by="g"),
    "split_gap": lambda audit: audit.split_gap("split"),
    "segments": lambda audit: audit.segments(["kind", "scale"], depth=2, ci=0.95),
    "worst_segments": lambda audit: audit.worst_segments(["g", "kind", "scale"], k=2),
    "compare by cod": lambda audit: audit.compare("base", by="kind", metric="cod"),
    "controlled segments": lambda audit: audit.worst_segments(["g"], control_for="predicted"),
    "compute_calibration": lambda audit: audit.compute_calibration("kind", bin_count=3),
    "decompose_score": lambda audit: audit.decompose_score(by="kind"),
    "decompose_change": lambda audit: audit.decompose_change("split", "train", "kind"),
    "diagnose": lambda audit: audit.diagnose("kind"),
    "worst_rows": lambda audit: audit.worst_rows(3),
    "check": lambda audit: audit.check("mae_hi < 4", by="g"),
}


def build_remote_and_local_audits(directory, client, **roles):
    models = {"p": prm.quantiles(FORECAST), "base": "base"}
    return [
        prm.audit(directory, actual="y", predicted=models, client=dask_client, **roles)
        for dask_client in (client, None)
    ]


@pytest.mark.parametrize("run_analysis", ANALYSES.values(), ids=ANALYSES)
@pytest.mark.parametrize("roles", [{}, {"weight": "w", "cluster": "shop"}], ids=["time", "cluster"])
def test_dask_result_matches_local_result(directory, client, run_analysis, roles):
    remote, local = map(run_analysis, build_remote_and_local_audits(directory, client, **roles))
    assert local.height
    assert_frame_equal(remote, local, rel_tol=1e-9, abs_tol=1e-12)


def test_one_file_is_split_among_workers(directory, client, monkeypatch):
    monkeypatch.setattr(dask, "_MIN_SLICE_ROW_COUNT", 100)
    remote, local = build_remote_and_local_audits(directory / "1.parquet", client)
    monkeypatch.setattr(client, "submit", submit := Mock(wraps=client.submit))
    assert_frame_equal(remote.evaluate("g", metrics="mae"), local.evaluate("g", metrics="mae"))
    assert submit.call_count == 2


def test_dask_report_matches_local_report(directory, client):
    remote, local = (
        a.report(["g", "kind"], split="split").tables
        for a in build_remote_and_local_audits(directory, client)
    )
    assert remote.keys() == local.keys() - {"incidents", "incident_history"}
    for name in remote:
        assert_frame_equal(remote[name], local[name], rel_tol=1e-9, abs_tol=1e-12)


def test_worker_termination_does_not_change_result(directory, client, tmp_path):
    marker_path, parent_pid = tmp_path / "killed", os.getpid()

    def stop_worker_once(column):
        if os.getpid() != parent_pid and not marker_path.exists():
            marker_path.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return column

    predicted = pl.col("p").map_batches(stop_worker_once, pl.Float64, is_elementwise=True)
    remote, local = (
        prm.audit(directory, actual="y", predicted=predicted, client=dask_client).evaluate(
            "g", metrics=METRICS[:4]
        )
        for dask_client in (client, None)
    )
    assert marker_path.exists()
    assert_frame_equal(remote, local, rel_tol=1e-9)
    client.wait_for_workers(2)


def test_worker_result_size_does_not_grow_with_row_count(client, tmp_path_factory, monkeypatch):
    gather, result_sizes = client.gather, []

    def record_result_size(futures):
        results = gather(futures)
        result_sizes[-1] += len(pickle.dumps(results))
        return results

    monkeypatch.setattr(client, "gather", record_result_size)
    for row_count in (60_000, 240_000):
        result_sizes.append(0)
        audit = build_remote_and_local_audits(
            write_partitions(tmp_path_factory.mktemp("rows"), row_count), client
        )[0]
        audit.evaluate("g", metrics=["mae", "r2", "median_ae"], ci=0.95)
    assert result_sizes[1] < 2 * result_sizes[0]


def test_unmergeable_metric_or_key_raises_input_error(directory, client):
    audit = build_remote_and_local_audits(directory, client)[0]
    with pytest.raises(prm.InputError, match=r"spearman .* cannot be merged"):
        audit.evaluate(metrics="spearman")
    with pytest.raises(prm.InputError, match="needs all the rows at once"):
        audit.evaluate(pl.col("y") > pl.col("y").mean())


@pytest.mark.parametrize("on_dask", [True, False])
@pytest.mark.parametrize("corruption", ["truncated", "overwritten", "missing column"])
def test_corrupt_partition_error_names_file(client, tmp_path, corruption, on_dask):
    corrupt_path = write_partitions(tmp_path, 9000) / "2.parquet"
    content = corrupt_path.read_bytes()
    if corruption == "missing column":
        pl.read_parquet(corrupt_path).drop("shop").write_parquet(corrupt_path)
    else:
        corrupt_path.write_bytes(
            content[:5000]
            if corruption == "truncated"
            else content[:4] + bytes(60_000) + content[60_004:]
        )
    with pytest.raises(prm.InputError, match=r"2\.parquet"):
        prm.audit(tmp_path, actual="y", predicted="p", client=client if on_dask else None).evaluate(
            "g"
        )


def test_scheduler_option_matches_local_output(directory, client):
    command = ["evaluate", str(directory), "--actual", "y", "--predicted", "p", "--by", "g"]
    remote = CliRunner().invoke(main, [*command, "--scheduler", client.scheduler.address])
    assert (remote.exit_code, remote.stdout) == (0, CliRunner().invoke(main, command).stdout)


def test_custom_metric_runs_on_workers(directory, client):
    @prm.metric
    def numpy_mae(rows):
        return rows.mean(np.abs(rows.error))

    table = build_remote_and_local_audits(directory, client)[0].evaluate(
        "g", metrics=["mae", numpy_mae]
    )
    assert table["numpy_mae"].to_list() == pytest.approx(table["mae"].to_list())


def test_dask_backtest_matches_local_result(client, tmp_path):
    samples = pl.concat_list("a", "b", 2 * pl.col("a") - pl.col("b"))
    for index, partition in enumerate(BACKTEST.with_columns(x=samples).iter_slices(200)):
        partition.write_parquet(tmp_path / f"{index}.parquet")
    remote, local = (
        create_audit(tmp_path, predicted=["a", prm.samples("x")], client=each)
        for each in (client, None)
    )
    for run_analysis in [
        lambda audit: audit.evaluate("horizon", metrics=["rmsse", "crps"], ci=0.95),
        lambda audit: audit.rank_models(by="region"),
        lambda audit: audit.evaluate_levels([[], ["region"]]),
    ]:
        assert_frame_equal(run_analysis(remote), run_analysis(local), rel_tol=1e-7)

"""The timed cases of `benchmarks.regression`. A worker process runs them by name."""

from functools import cache, lru_cache, partial
from pathlib import Path

from benchmarks import datasets, workloads
from benchmarks.handwritten import FIVE_METRICS
from benchmarks.timing import measure_call, run_python

# Two or more of each kind of metric, and the model that each needs.
_SINGLE_METRICS = {
    **dict.fromkeys(["mae", "mape", "poisson_deviance", "r2", "pearson", "max_ae"], "p"),
    **dict.fromkeys(["error_skew", "outlier_rate", "median_ae", "d2_absolute_error"], "p"),
    **dict.fromkeys(["tail_share", "spearman", "gini"], "p"),
    "wis": workloads.FORECAST,
}
_IMPORT_SCRIPT = "import polars as pl, polars_regmetrics as prm\n"
_SMALL_FRAME = "pl.DataFrame({'y': range(100), 'p': range(1, 101)})"
_STARTUP_SCRIPTS = {
    "import": "",
    "first expression": f"{_SMALL_FRAME}.select(prm.reg('p').against('y').mae())",
    "first evaluate": f"prm.audit({_SMALL_FRAME}, actual='y', predicted='p').evaluate()",
    "first interval": f"prm.audit({_SMALL_FRAME}, actual='y', predicted='p').evaluate(ci=0.95)",
}


def _iterate_grouped_cases():
    evaluate_median = partial(
        workloads.evaluate_with_audit, metric_names=[*FIVE_METRICS, "median_ae"]
    )
    evaluate_mae = partial(workloads.evaluate_with_expressions, metric_names=["mae"])
    for group_count in (100, 100_000):
        loader = partial(datasets.generate_predictions, 10_000_000, group_count)
        prefix = f"grouped, 10M rows, {group_count:,} groups"
        yield f"{prefix}, five metrics", loader, workloads.evaluate_with_audit
        yield f"{prefix}, median", loader, evaluate_median
        yield f"{prefix}, expression", loader, evaluate_mae
    loader = partial(datasets.generate_categorical_predictions, 10_000_000, 100_000)
    yield "grouped, 10M rows, 100,000 categories", loader, workloads.evaluate_with_audit


def _iterate_audit_cases():
    loader = partial(datasets.generate_predictions, 200_000, 20)
    yield "audit, intervals, 200,000 rows", loader, workloads.evaluate_intervals
    loader = partial(datasets.generate_audit_frame, 10_000_000)
    for name, roles in workloads.DEPENDENCE_ROLES.items():
        runner = partial(workloads.evaluate_intervals, **roles)
        yield f"audit, intervals, 10M rows, {name}", loader, runner
    yield "audit, report, 10M rows", loader, workloads.render_report
    loader = partial(datasets.generate_audit_frame, 1000)
    yield "audit, report, 1,000 rows", loader, workloads.render_report
    loader = partial(datasets.generate_search_frame, 5_000_000)
    yield "audit, segments, 5M rows", loader, workloads.list_segments
    for row_count in (1000, 1_000_000):
        loader = partial(datasets.generate_search_frame, row_count)
        yield f"audit, worst_segments, {row_count:,} rows", loader, workloads.search_segments
    loader = partial(_load_input, datasets.generate_audit_frame, 2_000_000, "Parquet")
    for name, runner in workloads.SCALE_WORKLOADS.items():
        yield f"scale, 2M rows of Parquet, {name}", loader, runner
    if datasets.FLIGHTS_PATH.exists():
        loader = partial(datasets.write_flights_test_split, Path.cwd())
        yield "audit, report, flights, command line", loader, workloads.run_flights_report


def _load_input(generate_frame, row_count, interface):
    return workloads.convert_input(generate_frame(row_count), interface, Path.cwd())


def _iterate_sweep_cases(row_count):
    for interface in workloads.INTERFACES:
        loader = partial(_load_input, datasets.generate_sweep_frame, row_count, interface)
        for name, runner in workloads.select_feature_runners(interface).items():
            yield f"feature, {name}, {interface}, {row_count:,} rows", loader, runner
    for name, shape in workloads.SHAPES.items():
        loader = partial(shape.generate_frame, row_count)
        for api, evaluator in workloads.EVALUATORS.items():
            runner = partial(evaluator, **shape.arguments)
            yield f"shape, {name}, {api}, {row_count:,} rows", loader, runner


def _iterate_metric_cases():
    for group_count, weight in [(100, None), (20_000, "w")]:
        loader = partial(datasets.generate_forecasts, 500_000, group_count)
        suffix = f"{group_count:,} groups{', weighted' if weight else ''}"
        for name, model in _SINGLE_METRICS.items():
            for api, evaluator in workloads.EVALUATORS.items():
                runner = partial(evaluator, metric_names=[name], models=[model], weight=weight)
                yield f"metric, {name}, {api}, {suffix}", loader, runner
        runner = partial(
            workloads.evaluate_with_audit, metric_names=workloads.TWENTY_METRICS, weight=weight
        )
        yield f"metric, twenty together, {suffix}", loader, runner


def _iterate_startup_cases():
    for name, script in _STARTUP_SCRIPTS.items():
        yield f"startup, {name}", partial(str, _IMPORT_SCRIPT + script), partial(run_python, "-c")


@cache
def get_cases():
    """Return, by name, each case's input loader and the timed function of that input."""
    cases = [
        *_iterate_startup_cases(),
        *_iterate_grouped_cases(),
        *_iterate_audit_cases(),
        *_iterate_sweep_cases(1000),
        *_iterate_sweep_cases(1_000_000),
        *_iterate_metric_cases(),
    ]
    return {name: (loader, runner) for name, loader, runner in cases}


@lru_cache(maxsize=1)  # Consecutive cases share a loader.
def _call_loader(loader):
    return loader()


def prepare_case(name):
    """Load the input of case `name`."""
    _call_loader(get_cases()[name][0])


def measure_case(name):
    """Return the seconds that one call of case `name` takes."""
    loader, runner = get_cases()[name]
    return measure_call(runner, _call_loader(loader))[0]

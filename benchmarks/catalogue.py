"""Single metrics, and twenty together, compared with the fastest library that has them.

It prints every case and then two summaries.
"""

from functools import partial

import polarbearings as pb
import polars as pl
import polars_ds as pds

import polars_regmetrics as prm
from benchmarks import datasets, workloads
from benchmarks.handwritten import aggregate_groups
from benchmarks.reporting import build_parser, emit_table, format_table, is_selected
from benchmarks.timing import assert_columns_close, measure_implementations

ROW_COUNT = 2_000_000
SUMMARY_METRICS = ["mae", "rmse", "mape", "pinball:0.9", "r2", "pearson", "median_ae", "spearman"]

# scikit-learn and SciPy need a Python call for each group, so they are never the fastest here.
POLARBEARINGS_FUNCTIONS = {
    "mae": pb.mae,
    "mse": pb.mse,
    "rmse": pb.rmse,
    "mape": pb.mape,
    "smape": pb.smape,
    "r2": pb.r2_score,
    "explained_variance": pb.explained_variance_score,
    "msle": pb.mean_squared_log_error,
    "rmsle": pb.root_mean_squared_log_error,
    "log_cosh": pb.log_cosh_loss,
    "poisson_deviance": pb.mean_poisson_deviance,
    "gamma_deviance": pb.mean_gamma_deviance,
    "tweedie_deviance:1.5": partial(pb.mean_tweedie_deviance, power=1.5),
    "d2_tweedie:1.5": partial(pb.d2_tweedie_score, power=1.5),
    "gini": pb.gini_coefficient,
    **{f"huber:{delta}": partial(pb.huber_loss, delta=delta) for delta in (1, 2, 5)},
    **{
        f"pinball:{level}": partial(pb.mean_pinball_loss, alpha=level)
        for level in (0.1, 0.25, 0.5, 0.9)
    },
}
UNWEIGHTED_PEER_EXPRESSIONS = {
    "mae": [pds.query_l1("y", "p")],
    "mse": [pds.query_l2("y", "p")],
    "mape": [pds.query_mape("y", "p")],
    "r2": [pds.query_r2("y", "p")],
    "adjusted_r2:3": [pds.query_adj_r2("y", "p", 3)],
    "max_ae": [pb.max_error("y", "p"), pds.query_l_inf("y", "p")],
    "median_ae": [pb.median_absolute_error("y", "p")],
    "d2_absolute_error": [pb.d2_absolute_error_score("y", "p")],
    "d2_pinball:0.9": [pb.d2_pinball_score("y", "p", alpha=0.9)],
    "pearson": [pds.corr("y", "p")],
    "spearman": [pds.corr("y", "p", method="spearman")],
}
WEIGHTED_PEER_EXPRESSIONS = {"pearson": [pds.weighted_corr("y", "p", "w")]}
# Pairs of a metric and a weight. polars-ds counts one more degree of freedom. polarbearings
# interpolates the quantile of D², and weights the rows of Gini differently.
DIFFERENT_DEFINITIONS = {("adjusted_r2:3", None), ("d2_pinball:0.9", None), ("gini", "w")}

FORECAST_METRICS = [
    *("coverage", "below_rate", "above_rate", "interval_width", "interval_score"),
    *("wis", "crossing_rate"),
]
METRIC_ARGUMENTS = {
    **dict.fromkeys(["error_quantile", "quantile_ae", "within_percent"], "0.9"),
    **dict.fromkeys(["epsilon_insensitive", "pinball", "d2_pinball"], "0.9"),
    **dict.fromkeys(FORECAST_METRICS[:5], "0.8"),
    **dict.fromkeys(["mase", "msse", "rmsse", "relative_mae", "relative_rmse"], "hi"),
    **dict.fromkeys(["tweedie_deviance", "d2_tweedie"], "1.5"),
    **{"power_error": "3", "asymmetric_mae": "2,1", "within": "5", "linex": "0.01"},
    **{"huber": "1", "adjusted_r2": "3"},
}
METRIC_NAMES = [
    f"{name}:{METRIC_ARGUMENTS[name]}" if name in METRIC_ARGUMENTS else name
    for name in prm.metrics.__all__
]


def list_peer_expressions(name, weight):
    expressions = WEIGHTED_PEER_EXPRESSIONS if weight else UNWEIGHTED_PEER_EXPRESSIONS
    function = POLARBEARINGS_FUNCTIONS.get(name)
    return expressions.get(name, []) + ([function("y", "p", weight=weight)] if function else [])


def measure_metric(frame, name, weight):
    """Return the milliseconds of `evaluate`, of the expression, and of the fastest peer or None."""
    model = workloads.FORECAST if name.partition(":")[0] in FORECAST_METRICS else "p"
    ours = {
        api: partial(evaluator, frame, [name], models=[model], weight=weight)
        for api, evaluator in workloads.EVALUATORS.items()
    }
    peers = {
        f"peer {index}": partial(aggregate_groups, frame, {name: expression})
        for index, expression in enumerate(list_peer_expressions(name, weight))
    }
    timings, results = measure_implementations(ours | peers, budget_seconds=0.3)
    for key in ours if (name, weight) in DIFFERENT_DEFINITIONS else results:
        assert_columns_close(
            results["evaluate"], results[key], [name], sort_key="g", tolerance=1e-6
        )
    peer_time = min((timings[key] for key in peers), default=None)
    return timings["evaluate"], timings["expression"], peer_time


def measure_twenty_metrics(frame):
    names = workloads.TWENTY_METRICS
    aggregates = {name: POLARBEARINGS_FUNCTIONS[name]("y", "p") for name in names}
    implementations = {
        "ours": partial(workloads.evaluate_with_audit, frame, names),
        "peer": partial(aggregate_groups, frame, aggregates),
    }
    timings, results = measure_implementations(implementations)
    assert_columns_close(*results.values(), names, sort_key="g")
    return timings["ours"], timings["peer"] / timings["ours"]


def summarize_cases(cases):
    """Return the range of ratios of each of `SUMMARY_METRICS`, and of all metrics with a peer."""
    cases = cases.drop_nulls("peer, ms")
    subsets = {name: cases.filter(metric=name) for name in SUMMARY_METRICS}
    subsets[f"all {cases['metric'].n_unique()} with a peer"] = cases
    rows = []
    for label, subset in subsets.items():
        row = {"metric": label}
        for api in workloads.EVALUATORS:
            times = subset[f"{api}, ms"]
            ratios = subset["peer, ms"] / times
            row[f"{api}, ms"] = f"{times.min():,.0f} to {times.max():,.0f}"
            row[f"{api}, ×"] = f"{ratios.min():.2f} to {ratios.max():.2f}"
        rows.append(row)
    return pl.DataFrame(rows)


def main():
    parser = build_parser(__doc__, has_filters=True)
    parser.add_argument("--all", action="store_true", help="include the cases that no peer has")
    arguments = parser.parse_args()
    row_count = round(ROW_COUNT * arguments.size_factor)
    rows, twenty_rows = [], []
    for group_count in (100, row_count // 20):
        frame = datasets.generate_forecasts(row_count, group_count)
        twenty_rows.append((group_count, *measure_twenty_metrics(frame)))
        rows += [
            (name, group_count, weight, *measure_metric(frame, name, weight))
            for name in METRIC_NAMES
            for weight in (None, "w")
            if is_selected(name, arguments.filters)
            and (arguments.all or list_peer_expressions(name, weight))
        ]
    columns = ["metric", "groups", "weight", "evaluate, ms", "expression, ms", "peer, ms"]
    cases = pl.DataFrame(rows, columns, orient="row", infer_schema_length=None)
    print(format_table(cases))
    table = pl.DataFrame(twenty_rows, ["groups", "ours, ms", "polarbearings, ×"], orient="row")
    emit_table("twenty", table, write=arguments.write)
    if not arguments.filters:
        emit_table("catalogue", summarize_cases(cases), write=arguments.write)


if __name__ == "__main__":
    main()

"""The rates of false and true findings of every method, and the coverage of every interval."""

from concurrent.futures import ProcessPoolExecutor
from functools import partial

import polars as pl

from benchmarks.reporting import build_parser, emit_table, is_selected
from benchmarks.scorecard import catalogue

RUN_COUNT = 400
REPORTED_SEED = 1_000_000


def main():
    parser = build_parser(__doc__, has_filters=True)
    parser.add_argument("--seed", type=int, default=REPORTED_SEED, help="the first seed")
    options = parser.parse_args()
    settings = {"run_count": round(RUN_COUNT * options.size_factor), "first_seed": options.seed}
    labels = [f"{case.scenario} {case.method}" for case in catalogue.CASES]
    indices = [index for index, label in enumerate(labels) if is_selected(label, options.filters)]
    names = [
        name for name in catalogue.COVERAGE if is_selected(f"coverage {name}", options.filters)
    ]
    with ProcessPoolExecutor() as pool:
        tables = {
            "scorecard": pool.map(partial(catalogue.measure_case, **settings), indices),
            "coverage": pool.map(partial(catalogue.measure_coverage, **settings), names),
        }
        for marker, rows in tables.items():
            table = pl.DataFrame(list(rows), infer_schema_length=None)
            emit_table(marker, table, write=options.write, digits=3)


if __name__ == "__main__":
    main()

"""The rates of false and true findings of every method, and the coverage of every interval."""

from concurrent.futures import ProcessPoolExecutor
from functools import partial

import polars as pl

from benchmarks.reporting import build_parser, emit_table, is_selected
from benchmarks.scorecard import catalogue, incidents, stories

RUN_COUNT = 400
REPORTED_SEED = 1_000_000


def main():
    parser = build_parser(__doc__, has_filters=True)
    parser.add_argument("--seed", type=int, default=REPORTED_SEED, help="the first seed")
    options = parser.parse_args()
    settings = {"run_count": round(RUN_COUNT * options.size_factor), "first_seed": options.seed}
    # Each table's function, and its arguments by the text that a filter matches.
    tables = {
        "scorecard": (
            catalogue.measure_case,
            {f"{case.scenario} {case.method}": i for i, case in enumerate(catalogue.CASES)},
        ),
        "coverage": (catalogue.measure_coverage, {name: name for name in catalogue.COVERAGE}),
        "incidents": (catalogue.measure_scenario, {name: name for name in incidents.SCENARIOS}),
        "stories": (catalogue.measure_scenario, {name: name for name in stories.SCENARIOS}),
    }
    with ProcessPoolExecutor() as pool:
        for marker, (measure, arguments) in tables.items():
            selected = [
                x
                for text, x in arguments.items()
                if is_selected(f"{marker} {text}", options.filters)
            ]
            if rows := list(pool.map(partial(measure, **settings), selected)):
                table = pl.DataFrame(rows, infer_schema_length=None)
                emit_table(marker, table, write=options.write, digits=3)


if __name__ == "__main__":
    main()

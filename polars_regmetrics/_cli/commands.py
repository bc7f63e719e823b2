"""One command for each method of `Audit`."""

import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import click
import polars as pl

from polars_regmetrics import __version__
from polars_regmetrics._audit import Audit, get_input_paths
from polars_regmetrics._cli.audit_options import with_audit
from polars_regmetrics._cli.exit_status import CHECK_FAILED, CommandGroup, print_message
from polars_regmetrics._cli.formats import FORMATTERS, format_table
from polars_regmetrics._cli.options import (
    BY,
    COLUMNS,
    FDR,
    METRIC,
    METRICS,
    OUTPUT,
    REFERENCE,
    SEARCH,
    SPLITS,
    create_baseline_option,
    create_ci_option,
    create_column_option,
    create_count_option,
    create_every_option,
    create_metric_option,
    create_metrics_option,
)
from polars_regmetrics._core.errors import InputError
from polars_regmetrics._core.output import STDOUT, check_output_path, is_open_as, write_atomically
lazy from polars_regmetrics._io.incident_log import write_incidents

_BINARY_EXTENSIONS = ("parquet", "arrow", "feather", "xlsx", "xls", "gz")
_READABLE_FORMATS = ("table", "markdown")
_SEGMENT_DETAILS = ("where", "columns")


def _resolve_format(format: str | None, output: str | None) -> str:
    extension = Path(output or "").suffix.lower().removeprefix(".")
    if format is None and extension in _BINARY_EXTENSIONS:
        raise InputError(
            f'--output "{output}" names a binary format. Use .csv, .json, .md or .txt.'
        )
    extension = "markdown" if extension == "md" else extension
    return format or (extension if extension in FORMATTERS else "table")


def _write_output(audit: Audit, text: str, output: str | None) -> None:
    if output is not None:
        write_atomically(output, text, get_input_paths(audit))
        return
    # One large write to a pipe that closes reports a short count instead of an error.
    content = memoryview(text.encode())
    while content:
        content = content[sys.stdout.buffer.write(content) :]
    sys.stdout.buffer.flush()


def _to_arguments(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `options` that have a value, so that the others take the Python defaults."""
    return {
        name: list(value) if isinstance(value, tuple) else value
        for name, value in options.items()
        if value not in (None, ())
    }


def _warn_about_similar_keys(result: pl.DataFrame, key_names: Sequence[str]) -> None:
    """Report labels that can be one value typed in two ways. They remain separate groups."""
    for name in key_names:
        if result.schema[name] == pl.String:
            first_labels: dict[str, str] = {}
            for label in result[name].drop_nulls().unique(maintain_order=True):
                first = first_labels.setdefault(label.casefold().removesuffix("."), label)
                if first != label:
                    print_message(f'Warning: "{first}" and "{label}" in "{name}" are two groups.')
                    break


def _run_method(
    audit: Audit,
    method: Callable[..., pl.DataFrame],
    options: dict[str, Any],
    *,
    hidden_names: Sequence[str] = (),
) -> pl.DataFrame:
    """Call `method` and write its result. The formats for people omit `hidden_names`."""
    output = options.pop("output")
    format = _resolve_format(options.pop("format"), output)
    result = method(audit, **_to_arguments(options))
    text = FORMATTERS[format](result.drop(hidden_names) if format in _READABLE_FORMATS else result)
    _write_output(audit, text, output)
    _warn_about_similar_keys(result, options.get("by", ()))
    return result


@click.group(
    cls=CommandGroup,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__)
def main() -> None:
    """How wrong a regression or forecast model is, where, and whether a difference is real.

    FILE is Parquet, Arrow, CSV, TSV, JSON Lines or Excel; a glob or a directory of them; or - for
    standard input. The exit status is 1 only for a failed check or a new incident, and 2 for bad
    input.

    \b
    regmetrics evaluate preds.csv --actual y --predicted model --by region
    regmetrics report preds.parquet --actual y --predicted a --predicted b -o report.html
    """  # noqa: D301


@main.command()
@with_audit(BY, METRICS, create_ci_option(None), OUTPUT)
def evaluate(audit: Audit, **options: Any) -> None:
    """Metrics for each group and model."""
    _run_method(audit, Audit.evaluate, options)


@main.command()
@with_audit(create_baseline_option(is_required=True), BY, METRIC, create_ci_option(0.95), OUTPUT)
def compare(audit: Audit, **options: Any) -> None:
    """Whether each model is significantly better or worse than a baseline."""
    _run_method(audit, Audit.compare, options)


@main.command("rank-models")
@with_audit(METRIC, BY, create_baseline_option(is_required=False), create_ci_option(0.95), OUTPUT)
def rank_models(audit: Audit, **options: Any) -> None:
    """The models in order, and which of them could be the best."""
    _run_method(audit, Audit.rank_models, options)


@main.command("evaluate-levels")
@with_audit(
    click.option(
        "--level",
        "--levels",
        "levels",
        multiple=True,
        required=True,
        metavar="COL,COL",
        help='The columns of one level, or "" or total for the total. Repeat for more.',
    ),
    METRICS,
    create_ci_option(None),
    OUTPUT,
)
def evaluate_levels(audit: Audit, levels: tuple[str, ...], **options: Any) -> None:
    """Metrics at each level of a hierarchy."""
    names = [
        [] if level in ("", "total") else list(map(str.strip, level.split(","))) for level in levels
    ]
    _run_method(audit, Audit.evaluate_levels, {"levels": names, **options})


@main.command("over-time")
@with_audit(
    create_every_option("by the span"),
    BY,
    METRICS,
    create_ci_option(0.95),
    OUTPUT,
)
def over_time(audit: Audit, **options: Any) -> None:
    """Metrics for each period."""
    _run_method(audit, Audit.over_time, options)


@main.command("save-state")
@with_audit(
    BY,
    create_every_option("1d"),
    METRICS,
    click.option("-o", "--output", required=True, metavar="OUT", help="The Parquet file to write."),
)
def save_state(audit: Audit, output: str, **options: Any) -> None:
    """Sums by group and period, which --state reads instead of the rows."""
    print_message(f"Wrote {audit.save_state(output, **_to_arguments(options))}")


@main.command("detect-changes")
@with_audit(METRIC, BY, FDR, OUTPUT)
def detect_changes(audit: Audit, **options: Any) -> None:
    """Significant steps, trends and spikes in a metric over time."""
    if _run_method(audit, Audit.detect_changes, options).is_empty():
        print_message("No step, trend or spike was shown to be significant.")


@main.command("find-incidents")
@with_audit(
    COLUMNS,
    create_metric_option("that of compare, and bias"),
    create_count_option("--depth", 2, "Combine up to this many columns."),
    click.option("--min-ratio", default=1.1, show_default=True, help="The least rise in the loss."),
    create_count_option("--min-rows", 30, "The least number of rows in an incident."),
    FDR,
    click.option("-k", "--k", default=10, show_default=True, help="The maximum per model."),
    click.option(
        "--log",
        metavar="FILE",
        help="The known incidents, as .parquet, .json or .csv. It is created or rewritten.",
    ),
    OUTPUT,
)
def find_incidents(audit: Audit, log: str | None, **options: Any) -> None:
    """When and where the errors rose. With --log, exit with status 1 for a new incident."""
    inputs, output = get_input_paths(audit), options["output"]
    if log is not None:
        path = check_output_path(log, inputs)
        if output is not None and Path(output).expanduser().resolve() == path.resolve():
            raise InputError(f'--output and --log are both "{log}". Give each its own file.')
    format, options["previous"] = _resolve_format(options.pop("format"), options.pop("output")), log
    result = audit.find_incidents(**_to_arguments(options))
    if format in _READABLE_FORMATS and result.is_empty():
        _write_output(audit, "No incident was found.\n", output)
    else:
        shown = result.drop(_SEGMENT_DETAILS) if format in _READABLE_FORMATS else result
        _write_output(audit, FORMATTERS[format](shown), output)
    # Written last, the log never marks an incident as known that was not reported.
    if log is not None:
        write_incidents(result, log, inputs)
    if new_count := (result["status"] == "new").sum():
        print_message(f"New incidents: {new_count}.")
        sys.exit(CHECK_FAILED)


@main.command("split-gap")
@with_audit(
    SPLITS,
    BY,
    create_metric_option("rmse"),
    create_ci_option(0.95),
    OUTPUT,
)
def split_gap(audit: Audit, **options: Any) -> None:
    """Test error against training error, which shows overfitting."""
    _run_method(audit, Audit.split_gap, options)


@main.command()
@with_audit(
    COLUMNS,
    create_count_option("--depth", 1, "Combine up to this many columns."),
    METRICS,
    create_ci_option(None),
    create_count_option("--min-rows", 1, "Omit smaller segments."),
    OUTPUT,
)
def segments(audit: Audit, **options: Any) -> None:
    """Metrics for each value or bin of some columns."""
    _run_method(audit, Audit.segments, options, hidden_names=_SEGMENT_DETAILS)


@main.command("worst-segments")
@with_audit(COLUMNS, SEARCH, create_baseline_option(is_required=False), OUTPUT)
def worst_segments(audit: Audit, **options: Any) -> None:
    """The distinct segments where a model is significantly worse."""
    if _run_method(audit, Audit.worst_segments, options, hidden_names=_SEGMENT_DETAILS).is_empty():
        print_message("No segment of up to half the rows was shown to be worse.")


@main.command("compute-calibration")
@with_audit(
    BY,
    create_count_option("--bin-count", 10, "The largest number of bins."),
    create_baseline_option(is_required=False),
    create_ci_option(0.95),
    OUTPUT,
)
def compute_calibration(audit: Audit, **options: Any) -> None:
    """Actual against expected in bins of equal weight."""
    _run_method(audit, Audit.compute_calibration, options)


@main.command("decompose-score")
@with_audit(create_metric_option("mse"), BY, OUTPUT)
def decompose_score(audit: Audit, **options: Any) -> None:
    """A score as miscalibration, discrimination and uncertainty."""
    _run_method(audit, Audit.decompose_score, options)


@main.command("decompose-change")
@with_audit(
    SPLITS,
    create_column_option("--by", multiple=True, required=True, help="Gives the groups."),
    METRIC,
    create_ci_option(0.95),
    OUTPUT,
)
def decompose_change(audit: Audit, **options: Any) -> None:
    """A change between splits as each group's mix effect and rate effect."""
    _run_method(audit, Audit.decompose_change, options)


@main.command("find-degraded-segments")
@with_audit(SPLITS, COLUMNS, SEARCH, OUTPUT)
def find_degraded_segments(audit: Audit, **options: Any) -> None:
    """The distinct segments that are significantly worse than on the reference rows."""
    method = Audit.find_degraded_segments
    if _run_method(audit, method, options, hidden_names=_SEGMENT_DETAILS).is_empty():
        print_message("No segment was shown to be worse than on the reference rows.")


@main.command()
@with_audit(
    BY,
    click.option(
        "--large-errors-catastrophic", is_flag=True, help="One large error is very costly."
    ),
    click.option(
        "--outliers-are-noise/--outliers-are-real",
        default=None,
        help="The cause of the largest errors, if known.",
    ),
    click.option(
        "--needs-plain-units", is_flag=True, help="Readers expect the average error size."
    ),
    OUTPUT,
)
def diagnose(audit: Audit, **options: Any) -> None:
    """The shape of the errors, and which metric should lead."""
    is_printed = options["output"] is None and _resolve_format(options["format"], None) == "table"
    result = _run_method(
        audit, Audit.diagnose, options, hidden_names=["reasons"] if is_printed else []
    )
    if is_printed:
        key_names = result.columns[: result.columns.index("predicted") + 1]
        reasons = result[[*key_names, "reasons"]].explode("reasons")
        _write_output(audit, "\n" + format_table(reasons), None)


def _list_failure_hints(failed: pl.DataFrame, condition: str) -> list[str]:
    """Explain the rules by which rows of `failed` can fail although they meet `condition`."""
    hints = {
        "n_unpredicted": "Unpredicted rows fail unless the condition names n_unpredicted.",
        "n_missing": (
            "A group with more rows left out than used, or with a null in an --error column, "
            "fails unless the condition names n_missing."
        ),
    }
    return [hint for name, hint in hints.items() if failed[name].sum() and name not in condition]


@main.command()
@with_audit(
    click.option(
        "--require",
        required=True,
        metavar="SQL",
        help='As in "mae <= 12 AND abs(bias) < 1". mae_hi is the upper bound of the interval.',
    ),
    BY,
    create_metrics_option("An additional metric, as in p90=quantile_ae:0.9."),
    create_ci_option(0.95),
    OUTPUT,
)
def check(audit: Audit, format: str | None, output: str | None, **options: Any) -> None:
    """Exit with status 1 unless every group and model meets a condition.

    A null or NaN value, or no rows, do not pass. Nor do unpredicted rows, unless the condition
    names n_unpredicted. A group with more rows left out than used, or with a null in an --error
    column, fails unless the condition names n_missing.

    The table shows the rows that fail; the other formats have all rows.
    """
    format, condition = _resolve_format(format, output), options["require"]
    result = audit.check(**_to_arguments(options))
    failed = result.filter(~pl.col("passed"))
    if format != "table" or failed.height or output is not None:
        _write_output(audit, FORMATTERS[format](failed if format == "table" else result), output)
    outcome = f"Failed: {failed.height} of" if failed.height else "Passed: all"
    summary = f"{outcome} {result.height} checked against {condition!r}."
    print_message(" ".join([summary, *_list_failure_hints(failed, condition)]))
    if failed.height:
        sys.exit(CHECK_FAILED)


@main.command()
@with_audit(
    COLUMNS,
    create_baseline_option(is_required=False),
    create_column_option("--group-by", "by", help="Give each of its labels its own view."),
    click.option("--pool", is_flag=True, help="Pool all rows, even targets of different scales."),
    create_column_option("--split", help="Its reference rows are only compared with the others."),
    REFERENCE,
    METRIC,
    create_count_option("--min-rows", 10, 'Pool smaller segments as "other".'),
    click.option("--title", help="The page's heading."),
    click.option("--unit", help="The target's unit, such as min or $."),
    click.option(
        "-o",
        "--output",
        default="report.html",
        show_default=True,
        metavar="OUT",
        help="The page to write.",
    ),
)
def report(audit: Audit, columns: tuple[str, ...], output: str, **options: Any) -> None:
    """One offline HTML page that says whether to ship a model."""
    if options.pop("pool"):
        if options["by"] is not None:
            raise click.UsageError(
                "--group-by separates the rows, and --pool pools them. Pass one."
            )
        options["by"] = False
    path = audit.report(list(columns) or None, **_to_arguments(options)).save(output)
    # The message must not become part of a page that was written to standard output.
    click.echo(f"Wrote {path}", err=not path.is_file() or is_open_as(path, STDOUT))

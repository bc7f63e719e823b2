"""Options that several commands share. They have the names of the Python parameters."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import click

from polars_regmetrics._cli.formats import FORMATTERS

type Command = Callable[..., Any]
type Decorator = Callable[[Command], Command]


def combine_options(*decorators: Decorator) -> Decorator:
    """Return one decorator for `decorators`, which the help lists in this order."""

    def apply_options(command: Command) -> Command:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply_options


def create_column_option(*names: str, help: str, **settings: Any) -> Decorator:
    """Return an option whose value is a column name."""
    return click.option(*names, metavar="COL", help=help, **settings)


def create_count_option(name: str, default: int, help: str) -> Decorator:
    """Return an option whose value is an integer."""
    return click.option(name, default=default, show_default=True, help=help)


def create_ci_option(default: float | None) -> Decorator:
    """Return the `--ci` option."""
    help = "The confidence level, as in 0.95."
    return click.option("--ci", type=float, default=default, show_default=True, help=help)


def create_metric_option(default_description: str) -> Decorator:
    """Return the `--metric` option of a command that takes one metric."""
    help = f"As in mae or pinball:0.9. Default: {default_description}."
    return click.option("--metric", metavar="NAME", help=help)


def _parse_metric_aliases(
    _context: object, _option: object, texts: tuple[str, ...]
) -> dict[str, str] | None:
    metrics: dict[str, str] = {}
    for text in texts:
        alias, name = text.split("=", 1) if "=" in text.partition(":")[0] else (text, text)
        if metrics.setdefault(alias, name) != name:
            raise click.BadParameter(f"The alias {alias!r} names two metrics. Rename one.")
    return metrics or None


def create_metrics_option(help: str) -> Decorator:
    """Return the `--metric` option of a command that takes several metrics."""
    return click.option(
        "--metric",
        "--metrics",
        "metrics",
        multiple=True,
        metavar="[ALIAS=]NAME",
        callback=_parse_metric_aliases,
        help=help,
    )


def _parse_period(_context: object, _option: object, text: str | None) -> str | float | None:
    period: str | float | None = text
    with suppress(ValueError):
        period = float(text or "")
        period = int(text or "")
    return period


def create_every_option(default_description: str) -> Decorator:
    """Return the `--every` option."""
    help = f"As in 1d, 1w or 1mo. Default: {default_description}."
    return click.option("--every", metavar="PERIOD", callback=_parse_period, help=help)


def create_baseline_option(*, is_required: bool) -> Decorator:
    """Return the `--baseline` option."""
    help = "The model that the others are compared with."
    return click.option("--baseline", required=is_required, metavar="MODEL", help=help)


BY = create_column_option("--by", multiple=True, help="Group by this column. Repeat for more.")
COLUMNS = create_column_option(
    "--columns",
    "--column",
    "--segments",
    "--by",
    "columns",
    multiple=True,
    help="A column to split into segments. Repeat for more. Default: those without a role.",
)
FDR = click.option("--fdr", default=0.05, show_default=True, help="The false discovery rate.")
METRIC = create_metric_option("chosen from the data, usually mae")
METRICS = create_metrics_option(
    "As in mae or p90=quantile_ae:0.9. Repeat for more. Default: mae, rmse, bias, r2."
)
OUTPUT = combine_options(
    click.option(
        "--format",
        type=click.Choice(list(FORMATTERS)),
        help="Default: the extension of --output, or else table.",
    ),
    click.option("-o", "--output", metavar="OUT", help="Write to this file, not standard output."),
)
REFERENCE = click.option(
    "--reference", default="train", show_default=True, help="The split to compare with."
)
SPLITS = combine_options(
    create_column_option("--split", required=True, help="Assigns rows to splits or periods."),
    REFERENCE,
)
SEARCH = combine_options(
    create_count_option("--depth", 2, "Combine up to this many columns."),
    METRIC,
    click.option("-k", "--k", default=10, show_default=True, help="The maximum per model."),
    create_count_option("--min-rows", 30, "Do not test smaller segments."),
    FDR,
    create_column_option(
        "--control-for", multiple=True, help='Compare rows alike in this column, or in "predicted".'
    ),
)

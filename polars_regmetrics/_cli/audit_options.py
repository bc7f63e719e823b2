"""The options that every command has, and the audit that they describe."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import wraps
from importlib.util import find_spec
from typing import Any

import click
lazy import distributed

from polars_regmetrics._audit import Audit, audit, get_input_paths, load_state
from polars_regmetrics._cli.options import Command, Decorator, combine_options, create_column_option
from polars_regmetrics._core.errors import InputError
from polars_regmetrics._core.output import STDOUT, check_output_path, is_open_as
from polars_regmetrics._core.progress import with_progress_bars
from polars_regmetrics._expr.namespace import QuantileNamespace, SampleNamespace

_ROLE_OPTIONS = combine_options(
    click.argument("files", nargs=-1, metavar="FILE..."),
    click.option(
        "--state",
        multiple=True,
        is_flag=False,
        flag_value="",
        metavar="FILE",
        help="Read saved states instead of rows. They hold the roles.",
    ),
    create_column_option("--actual", help="The observed values."),
    create_column_option(
        "--predicted", multiple=True, help="A model's predictions. Repeat for more models."
    ),
    create_column_option(
        "--error", multiple=True, help="Actual minus predicted, instead of those two."
    ),
    click.option(
        "--quantile",
        multiple=True,
        metavar="LEVEL=COL",
        help="A quantile of a forecast, as in 0.1=q10. Repeat for each.",
    ),
    click.option(
        "--actuals", multiple=True, metavar="FILE", help="The actuals, to join on --keys."
    ),
    create_column_option("--weight", help="Each row's weight."),
    create_column_option(
        "--cluster", multiple=True, help="Units, such as customers, whose rows are correlated."
    ),
    create_column_option(
        "--fold", multiple=True, help="Identifies a fit of a cross-validation. Repeat for more."
    ),
    click.option("--no-cluster", is_flag=True, help="Do not detect a series key to cluster by."),
    create_column_option(
        "--time", help="Rows near in time are correlated. Default: the one date column."
    ),
    click.option("--independent", is_flag=True, help="Treat rows as independent, even if dated."),
)
_FORECAST_OPTIONS = combine_options(
    create_column_option("--series", multiple=True, help="Identifies a series. Repeat for more."),
    create_column_option("--cutoff", help="The last time that each forecast could use."),
    click.option(
        "--history", multiple=True, metavar="FILE", help="Past actuals, for scaled metrics."
    ),
    click.option("--season", default=1, show_default=True, help="The lag of their naive forecast."),
    click.option(
        "--average", type=click.Choice(["series", "rows"]), help="Default with --series: series."
    ),
    create_column_option("--model", help="In a long table, the models' names."),
    create_column_option("--quantile-level", help="In a long table, each prediction's level."),
    create_column_option("--sample-id", help="In a long table, each sample's number."),
    click.option(
        "--interval-level", type=float, help="The coverage of columns such as yhat_lower: 0.8."
    ),
    create_column_option(
        "--keys",
        "--key",
        multiple=True,
        help="Identifies a forecast, in a long table or in --actuals. Repeat for more.",
    ),
    create_column_option(
        "--samples", multiple=True, help="A model's samples, as a list in each row."
    ),
)
_READ_OPTIONS = combine_options(
    click.option("--encoding", default="utf-8", show_default=True, help="The encoding of text."),
    click.option(
        "--decimal", type=click.Choice([".", ","]), help="The decimal mark, if ambiguous."
    ),
    click.option("--date-format", metavar="FORMAT", help="As in %d/%m/%Y, if ambiguous."),
    click.option("--sheet", metavar="NAME", help="The workbook's sheet, if ambiguous."),
    click.option(
        "--scheduler", metavar="ADDRESS", help="A Dask scheduler whose workers read the files."
    ),
)
_AUDIT_PARAMETERS = (
    "actual", "weight", "time", "independent",
    "cutoff", "season", "average", "model", "quantile_level", "sample_id", "interval_level",
    "encoding", "decimal", "date_format", "sheet",
)  # fmt: skip
_CONVERTED_PARAMETERS = (
    "predicted", "error", "quantile", "samples", "cluster", "no_cluster", "fold",
    "series", "history", "actuals", "keys", "scheduler",
)  # fmt: skip


def _parse_quantiles(pairs: Sequence[str]) -> list[QuantileNamespace]:
    columns: dict[float, str] = {}
    for pair in pairs:
        try:
            level_text, name = pair.split("=", 1)
            level = float(level_text)
        except ValueError:
            raise InputError(
                f'--quantile must be LEVEL=COL, as in 0.1=q10, not "{pair}".'
            ) from None
        if level in columns:
            raise InputError(
                f'--quantile gives level {level} twice, for "{columns[level]}" and "{name}". '
                "Give each level once."
            )
        columns[level] = name
    return [QuantileNamespace(columns)] if columns else []


@contextmanager
def _open_dask_client(address: str) -> Iterator[Any]:
    if not find_spec("distributed"):
        raise InputError('--scheduler needs the "dask" extra: pip install "dask[distributed]".')
    try:
        client = distributed.Client(address)
    except (OSError, ValueError) as error:
        raise InputError(f'Cannot reach a Dask scheduler at "{address}": {error}') from None
    with client:
        yield client


def _load_states(paths: list[str], options: dict[str, Any]) -> Audit:
    """Load the states at `paths`, removing the options for rows from `options`."""
    context = click.get_current_context()
    for name in (*_AUDIT_PARAMETERS, *_CONVERTED_PARAMETERS):
        if context.get_parameter_source(name) is click.core.ParameterSource.COMMANDLINE:
            raise InputError(
                f"--{name.replace('_', '-')} contradicts --state, which holds its roles. Omit it."
            )
        del options[name]
    return load_state(paths)


def _create_audit(options: dict[str, Any], stack: ExitStack) -> Audit:
    """Create the audit, removing its arguments from `options`."""
    if states := options.pop("state"):
        return _load_states([*filter(None, states), *options.pop("files")], options)
    if not options["files"]:
        raise InputError("Give a FILE of rows, or --state with saved states.")
    predicted = [*options.pop("predicted"), *_parse_quantiles(options.pop("quantile"))]
    predicted += map(SampleNamespace, options.pop("samples"))
    errors, scheduler = list(options.pop("error")), options.pop("scheduler")
    if not ((options["actual"] is not None) == bool(predicted) != bool(errors)):
        raise InputError("Give --actual COL with --predicted COL, or else --error COL.")
    options["cluster"] = list(options["cluster"]) or None
    if options.pop("no_cluster"):
        if options["cluster"] is not None:
            raise InputError("--cluster and --no-cluster contradict each other. Give only one.")
        options["cluster"] = False
    return audit(
        list(options.pop("files")),
        predicted=predicted or None,
        error=errors or None,
        client=None if scheduler is None else stack.enter_context(_open_dask_client(scheduler)),
        cluster=options.pop("cluster"),
        fold=list(options.pop("fold")) or None,
        series=list(options.pop("series")) or None,
        history=list(options.pop("history")) or None,
        actuals=list(options.pop("actuals")) or None,
        keys=list(options.pop("keys")) or None,
        **{name: options.pop(name) for name in _AUDIT_PARAMETERS},
    )


def _check_destination(audit: Audit, output: str | None) -> None:
    input_paths = get_input_paths(audit)
    if output is not None:
        check_output_path(output, input_paths)
    for path in input_paths:
        if is_open_as(path, STDOUT):
            raise InputError(
                f'Standard output is redirected to the input "{path}". Choose another file.'
            )


def with_audit(*command_options: Decorator) -> Decorator:
    """Add the shared options around `command_options`, and pass the command their audit."""

    def apply_options(command: Command) -> Command:
        @wraps(command)
        def run_command(**options: Any) -> None:
            with ExitStack() as stack:
                if sys.stderr.isatty():
                    stack.enter_context(with_progress_bars())
                audit = _create_audit(options, stack)
                _check_destination(audit, options["output"])
                command(audit, **options)

        return combine_options(_ROLE_OPTIONS, *command_options, _FORECAST_OPTIONS, _READ_OPTIONS)(
            run_command
        )

    return apply_options

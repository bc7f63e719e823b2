"""Generate the index in metrics.md and all of api.md from the package's metadata and docstrings."""

import inspect
import math
import re
import textwrap
from annotationlib import Format
from functools import cached_property
from pathlib import Path

import polars_regmetrics as prm
from polars_regmetrics._definition.naming import resolve_metric

METRICS_PATH = Path(__file__).with_name("metrics.md")
API_PATH = Path(__file__).with_name("api.md")
MARKER = "<!-- The rest is written by `make docs`. -->\n"
FAMILY_TITLES = {
    "_losses": "Losses, from the error alone",
    "_distribution": "The shape of the errors",
    "_relative": "Relative to the actuals",
    "_scaled": "Relative to a naive forecast or another model",
    "_fit": "Fit and correlation",
    "_calibration": "Calibration and ratio studies",
    "_deviance": "Deviances",
    "_intervals": "Central intervals of forecasts",
    "_forecast": "Quantile and sample forecasts",
}
METRIC_COLUMNS = ["Metric", "What it is", "Formula", "Unit", "Best", "Kind", "Undefined"]
API_INTRODUCTION = """# API reference

Examples assume `import polars as pl` and `import polars_regmetrics as prm`, and `tmp` is a
directory. Any name that is not on this page or in the [index of metrics](metrics.md) is private.
The [command line](command-line.md) has its own page.

"""
# The other members of these classes are for the package's own use.
PUBLIC_MEMBERS = {prm.Metric: ["__call__"], prm.InputError: []}


def format_parameters(function):
    """Return the parameter list of `function`, without `self` or annotations."""
    signature = inspect.signature(function, annotation_format=Format.FORWARDREF)
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in signature.parameters.values()
        if parameter.name != "self"
    ]
    # The formatter checks code blocks in Markdown too, and it requires double quotes.
    return str(inspect.Signature(parameters)).replace(repr(math.e), "e").replace("'", '"')


def format_table_row(cells):
    """Return `cells` as a row of a Markdown table."""
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |\n"


def format_metric_row(name):
    """Return the row of the index for the built-in metric `name`."""
    definition = getattr(prm.metrics, name)
    parameters = inspect.signature(definition).parameters.values()
    # A metric's kind is known only once its required parameters have values.
    arguments = ["1" if "n_" in p.name else "0.5" for p in parameters if p.default is p.empty]
    best = definition.best
    if callable(best):
        best = "level" if name == "coverage" else "(1 − level) / 2"
    return format_table_row(
        [
            f"`{name}{format_parameters(definition)}`",
            definition.__doc__.splitlines()[0],
            definition.formula,
            definition.unit,
            str(best),
            resolve_metric(f"{name}:{','.join(arguments)}").kind,
            definition.undefined,
        ]
    )


def render_metrics_page():
    """Return metrics.md: its hand-written introduction and one table for each family."""
    text = METRICS_PATH.read_text(encoding="utf-8").partition(MARKER)[0] + MARKER
    functions = {name: getattr(prm.metrics, name).function for name in prm.metrics.__all__}
    names = sorted(functions, key=lambda name: functions[name].__code__.co_firstlineno)
    for module, title in FAMILY_TITLES.items():
        text += f"\n## {title}\n\n" + format_table_row(METRIC_COLUMNS)
        text += format_table_row(["---"] * len(METRIC_COLUMNS))
        text += "".join(
            format_metric_row(name) for name in names if functions[name].__module__.endswith(module)
        )
    return text


def format_paragraph(paragraph):
    """Return one paragraph of a Google-style docstring as Markdown."""
    heading, _, body = paragraph.partition("\n")
    body = textwrap.dedent(body)
    if heading in ("Args:", "Attributes:", "Raises:"):
        entries = re.sub(r"\n +", " ", body)
        return f"{heading}\n\n" + re.sub(r"(?m)^(\S+): ", r"- `\1`: ", entries)
    if heading == "Returns:":
        return f"{heading} {body}"
    if heading in ("Example:", "Examples:"):
        return format_paragraph(body)
    paragraph = textwrap.dedent(paragraph)
    return f"```pycon\n{paragraph}\n```" if paragraph.startswith(">>>") else paragraph


def render_entry(name, member, level):
    """Return the heading, signature and docstring of `member`."""
    paragraphs = [f"{'#' * level} `{name}`"]
    if inspect.isfunction(member) and (parameters := format_parameters(member)) != "()":
        call = textwrap.fill(name.rpartition(".")[2] + parameters, 100, subsequent_indent="    ")
        paragraphs.append(f"```py\n{call}\n```")
    if not (docstring := inspect.getdoc(member)):
        raise ValueError(f"The public name {name} has no docstring.")
    return "\n\n".join([*paragraphs, *map(format_paragraph, docstring.split("\n\n"))]) + "\n"


def list_members(cls):
    """Return the public methods and properties of `cls` by name, except the built-in metrics."""
    members = {
        name: member
        for base in reversed(cls.__mro__)
        for name, member in vars(base).items()
        if inspect.isfunction(member) or isinstance(member, property | cached_property)
    }
    names = [name for name in members if name[0] != "_" and name not in prm.metrics.__all__]
    return {name: members[name] for name in PUBLIC_MEMBERS.get(cls, names)}


def iterate_entries(prefix, module):
    """Yield the entry of each function and class in `module.__all__`, functions first."""
    members = {name: getattr(module, name) for name in module.__all__}
    for name, member in members.items():
        if inspect.isfunction(member):
            yield render_entry(f"{prefix}.{name}", member, 3)
    for name, member in members.items():
        if inspect.isclass(member):
            yield render_entry(f"{prefix}.{name}", member, 3)
            for member_name, method in list_members(member).items():
                yield render_entry(f"{name}.{member_name}", method, 4)


def render_api_page():
    """Return api.md."""
    point_members = list_members(type(prm.reg("p")))
    forecast_members = list_members(type(prm.quantiles({0.1: "low", 0.9: "high"})))
    shared_names = ", ".join(f"`{name}`" for name in point_members if name in forecast_members)
    sections = [
        "## Package\n",
        "`frame.reg.audit(...)` is `prm.audit(frame, ...)` for a DataFrame or a LazyFrame.\n",
        *iterate_entries("prm", prm),
        "## Expressions\n",
        f"`Expr.reg` and `prm.reg(...)` have these methods, and one for each metric.\n"
        f"`prm.quantiles(...)` and `prm.samples(...)` have {shared_names} and the metrics.\n",
        *(render_entry(f"Expr.reg.{name}", member, 3) for name, member in point_members.items()),
        "## Charts and the report\n",
        *iterate_entries("prm.report", prm.report),
    ]
    return API_INTRODUCTION + MARKER + "\n" + "\n".join(sections)


PAGE_RENDERERS = {METRICS_PATH: render_metrics_page, API_PATH: render_api_page}

if __name__ == "__main__":
    for path, render_page in PAGE_RENDERERS.items():
        path.write_text(render_page(), encoding="utf-8")

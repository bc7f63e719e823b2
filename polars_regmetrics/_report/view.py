"""One state of the page's controls, and how figures and names are worded in it."""

import inspect
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import polars as pl

from polars_regmetrics._charts.drawing import list_models
from polars_regmetrics._charts.formatting import format_metric_value, get_metric_title
from polars_regmetrics._definition.metric import Metric
from polars_regmetrics._definition.naming import resolve_metric
from polars_regmetrics._report.blocks import Cell, Figure, FigureSpec
from polars_regmetrics._report.results import MetricResults, ReportResults

type Row = Mapping[str, Any]

_MAX_LISTED_NAMES = 4
_MAX_LABEL_LENGTH = 24
_CURRENCY_SYMBOLS = ("$", "€", "£", "¥", "₹")
_MEANINGS = frozendict(
    mae="the average miss",
    rmse="an average miss that counts large misses more",
    bias="the average of actual minus predicted",
    r2="the share of the actuals' variation that the model explains",
    wape="the total miss as a share of the total actuals",
    mase="the average miss as a multiple of a naive forecast's",
    rmsse="the RMSE as a multiple of a naive forecast's",
    wis="a score that grows with a forecast's width and with its misses",
    crps="the average miss of the whole forecast distribution",
    wql="the WIS as a share of the average actual",
    coverage="the share of actuals inside that range of the forecast",
)


def quote_name(value: object) -> str:
    """Return a user's name or value in quotes."""
    return f"“{value}”"


def format_count(count: int, noun: str = "row") -> str:
    """Return `count` with the singular or the plural of `noun`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def join_names(names: Sequence[str], conjunction: str = "and") -> str:
    """Return `names` in quotes as a phrase, which only counts the last of many."""
    names = list(map(quote_name, names))
    if len(names) > _MAX_LISTED_NAMES:
        names = [*names[:3], f"{len(names) - 3:,} others"]
    return names[0] if len(names) == 1 else f"{', '.join(names[:-1])} {conjunction} {names[-1]}"


def shorten_names(names: Sequence[str]) -> dict[str, str]:
    """Return a label for each of `names` that fits a narrow control, if those stay distinct."""
    for head_length in (10, _MAX_LABEL_LENGTH - 3, 3):
        tail_length = _MAX_LABEL_LENGTH - head_length - 1
        labels = {
            name: f"{name[:head_length]}…{name[-tail_length:]}"
            if len(name) > _MAX_LABEL_LENGTH
            else name
            for name in names
        }
        if len(set(labels.values())) == len(names):
            return labels
    return {name: f"{index}. {name}" for index, name in enumerate(names, start=1)}


def capitalize_text(text: str) -> str:
    """Return `text` with its first letter in upper case, and the others unchanged."""
    return text[:1].upper() + text[1:]


def explain_metric(metric: Metric) -> str:
    """Return the title of `metric`, followed by what it measures if that is known."""
    definition, title = metric.definition, get_metric_title(metric.name)
    summary = (inspect.getdoc(definition.function) or "").partition("\n")[0].partition(". ")[0]
    summary = summary.replace("`", "").removesuffix(".").removesuffix(", as a fraction")
    summary = summary[:1].lower() + summary[1:] if summary[1:2].islower() else summary
    meaning = _MEANINGS.get(definition.name, summary) if definition.is_builtin else summary
    return f"{title}, {meaning}" if meaning else title


@dataclass(frozen=True)
class View:
    """The page while `model` and the metric of `selected` are chosen. `unit` is the target's."""

    results: ReportResults
    selected: MetricResults
    model: str
    unit: str | None
    segment_indices: Mapping[str, int]
    """The explorer's index of each segment, by its condition."""

    @property
    def metric(self) -> Metric:
        """The selected metric."""
        return self.selected.metric

    @property
    def name(self) -> str:
        """The selected model's name, for a sentence."""
        return quote_name(self.model)

    @property
    def title(self) -> str:
        """The selected metric's display name."""
        return get_metric_title(self.metric.name)

    @property
    def tables(self) -> Mapping[str, pl.DataFrame]:
        """The tables of the selected metric."""
        return self.selected.tables

    @property
    def is_controlled(self) -> bool:
        """Whether the worst segments are compared with rows with a similar prediction."""
        return "worst_segments" in self.tables and self.results.choice.is_controlled(self.metric)

    @property
    def elsewhere(self) -> str:
        """The rows that the worst segments are compared with, for a sentence."""
        return "on other rows of that size" if self.is_controlled else "elsewhere"

    def filter_table(self, name: str) -> pl.DataFrame:
        """Return the selected model's rows of the table `name`. It is empty without that table."""
        table = self.tables.get(name)
        return pl.DataFrame() if table is None else table.filter(table["predicted"] == self.model)

    def get_unit(self, name: str) -> str:
        """Return the unit of the metric `name`."""
        return (self.results.headline_metrics.get(name) or resolve_metric(name)).definition.unit

    def get_row(self, name: str) -> Row:
        """Return the first row of `filter_table`, or an empty one."""
        return next(self.filter_table(name).iter_rows(named=True), {})

    def build_figures(self, specs: Mapping[str, FigureSpec]) -> Iterator[Figure]:
        """Yield the figure of each table in `specs` that exists and shows the selected model."""
        for name in (name for name in specs if name in self.tables):
            (plot, title, caption, is_shared), table = specs[name], self.tables[name]
            legend = tuple(list_models(table)) if is_shared else ()
            if legend or self.model in table["predicted"]:
                yield Figure(name, title, caption, partial(plot, table), legend)

    def sort_segments(self) -> pl.DataFrame:
        """Return the selected model's rows of the explorer, the worst first."""
        if not (table := self.filter_table("explorer")).height:
            return table
        return table.sort("rank", descending=True, nulls_last=True, maintain_order=True)

    def format_value(self, value: float | None, unit: str | None = None, digits: int = 3) -> str:
        """Return `value` for a sentence. `unit` is a metric's, by default the selected one's."""
        unit = unit or self.metric.definition.unit
        if value is None or not math.isfinite(value):
            return "undefined"
        text = format_metric_value(value, unit, digits=digits)
        if not self.unit or unit not in ("target", "squared"):
            return text
        if self.unit in _CURRENCY_SYMBOLS and unit == "target":
            return ("-" if value < 0 else "") + self.unit + text.removeprefix("-")
        return f"{text} {self.unit}{'²' if unit == 'squared' else ''}"

    def format_heading(self, title: str, unit: str | None = None) -> str:
        """Return a column's `title`, with the target's unit if its figures have that."""
        has_unit = self.unit and (unit or self.metric.definition.unit) == "target"
        return capitalize_text(f"{title}, {self.unit}" if has_unit else title)

    def build_column(
        self,
        title: str,
        table: pl.DataFrame,
        name: str,
        unit: str | None = None,
        *,
        digits: int = 3,
        signed: bool = False,
    ) -> tuple[str, tuple[Cell, ...]]:
        """Return the heading and the cells of the column `name`, with its intervals if any."""
        unit = unit or self.metric.definition.unit

        def format_cell(value: float | None) -> str:
            is_defined = value is None or not math.isnan(value)
            text = format_metric_value(value, unit, digits=digits, signed=signed)
            return text if is_defined else "undefined"

        notes = [""] * table.height
        if f"{name}_lo" in table.columns:
            bounds = zip(table[f"{name}_lo"], table[f"{name}_hi"], strict=True)
            notes = [
                "" if a is None else f"{format_cell(a)} to {format_cell(b)}" for a, b in bounds
            ]
        pairs = zip(table[name], notes, strict=True)
        cells = (Cell(format_cell(value), note, source=name) for value, note in pairs)
        return self.format_heading(title, unit), tuple(cells)


def build_text_column(title: str, values: pl.Series) -> tuple[str, tuple[Cell, ...]]:
    """Return the heading and the cells of a column of labels or counts."""
    is_count = values.name == "n"
    texts = (f"{value:,}" for value in values) if is_count else values.cast(str).fill_null("null")
    return title, tuple(map(Cell, texts))


def build_verdict_column(table: pl.DataFrame, metric: Metric) -> tuple[str, tuple[Cell, ...]]:
    """Return the verdicts of `table`, with the reason for any that its interval seems to deny."""

    def explain_verdict(verdict: str | None, low: float | None, high: float) -> str:
        if verdict == "incomplete":
            return "the winner skipped rows"
        if verdict is None or low is None:
            return "too little data to test" if verdict == "unclear" else ""
        if verdict != "unclear":
            return "the ratio is clearer than the difference" if low < 0 < high else ""
        if low <= 0 <= high:
            return ""
        if metric.target is not None:
            return (
                f"not shown to be nearer to {100 * metric.target:g}{'%' if metric.target else ''}"
            )
        return f"after allowing for {format_count(table['verdict'].count(), 'comparison')}"

    rows = table["verdict", "diff_lo", "diff_hi"].iter_rows()
    return "Verdict", tuple(Cell(row[0] or "", explain_verdict(*row)) for row in rows)

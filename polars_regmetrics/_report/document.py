"""`Report`: the page, with the tables and the charts behind it."""

import html
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
import polars as pl
lazy import altair as alt

from polars_regmetrics._charts import drawing
from polars_regmetrics._charts.drawing import ChartStyle
from polars_regmetrics._core.output import write_atomically
from polars_regmetrics._report import layout
from polars_regmetrics._report.blocks import Figure, Table
from polars_regmetrics._report.results import ReportResults
from polars_regmetrics._report.runtime import load_runtime
from polars_regmetrics._report.sections import explorer
from polars_regmetrics._report.sections.summary.decision import render_headline
from polars_regmetrics._report.view import View, capitalize_text, shorten_names

_ASSETS = files(__package__) / "assets"


@dataclass(frozen=True, repr=False)
class Report:
    """What `Audit.report` returns. It shows inline in notebooks.

    Attributes:
        title: The page's heading.
        tables: The figures behind the page, by name, for the view that it opens with.
        calls: For the tables that equal a public call, that call on a variable `audit`.
    """

    title: str
    tables: Mapping[str, pl.DataFrame]
    calls: Mapping[str, str]
    _views: Sequence[View]
    _inputs: Collection[Path] = field(default=())
    _groups: Mapping[str, Report] = frozendict()
    """The report of each group of `by`, or of all rows under an empty label."""

    @cached_property
    def _sections(self) -> list[layout.MergedSection]:
        return layout.render_sections(self._views)

    def _list_blocks[T](self, block_type: type[T]) -> list[T]:
        blocks = (block for section in self._sections for block, _ in section.blocks)
        return [block for block in blocks if isinstance(block, block_type)]

    @cached_property
    def charts(self) -> Mapping[str, alt.LayerChart]:
        """The Altair charts of `tables`, by name."""
        view = self._views[0]
        plots = {
            figure.name: figure.plot
            for figure in self._list_blocks(Figure)
            if figure.name in self.tables and figure.metric_name in (None, view.metric.name)
        }
        plots |= explorer.list_column_plots(view.results)
        style = ChartStyle(view.results.models, view.unit)
        return {name: drawing.to_altair_chart(plot(style)) for name, plot in plots.items()}

    def _build_script_data(self, figures: Mapping[Any, Figure]) -> dict[str, Any]:
        """Return all that the page's scripts select from."""
        first, results = self._views[0], self._views[0].results
        style = ChartStyle(results.models, first.unit, is_page=True)
        views = self._views[:: len(results.models)]
        return {
            "models": results.models,
            "colors": list(map(drawing.get_model_color, range(len(results.models)))),
            "metrics": [
                {
                    "name": view.metric.name,
                    "heading": view.format_heading(view.title),
                    "isFraction": view.metric.definition.unit == "fraction",
                }
                for view in views
            ],
            "views": [[view.metric.name, view.model] for view in self._views],
            "charts": [figure.plot(style) for figure in figures.values()],
            "tables": [
                [
                    [column.name, *explorer.to_json_values(column)]
                    for column in table.select_shown_columns()
                ]
                for table in self._list_blocks(Table)
            ],
            "explorer": explorer.build_explorer_data(results),
        }

    def to_html(self) -> str:
        """Return the whole page."""
        headlines = {label: render_headline(x._views[0]) for label, x in self._groups.items()}
        contents = {label: x._render_content(label, headlines) for label, x in self._groups.items()}
        return _render_template(
            "page.html",
            title=self.title,
            contents=contents,
            read_asset=_read_asset,
            runtime=load_runtime(),
        )

    def _render_content(self, group: str, headlines: Mapping[str, str]) -> str:
        first, results = self._views[0], self._views[0].results
        segment_figure = explorer.build_segment_figure(results)
        figures = {f.key: f for f in [*self._list_blocks(Figure), segment_figure] if f}
        return _render_template(
            "content.html",
            group=group,
            groups=headlines,
            title=self.title,
            results=results,
            first=first,
            model_labels=shorten_names(results.models),
            view_count=len(self._views),
            metric_titles={v.metric.name: capitalize_text(v.title) for v in self._views},
            colors={name: drawing.get_model_color(i) for i, name in enumerate(results.models)},
            sections=self._sections,
            segment_figure=segment_figure,
            chart_indices={key: index for index, key in enumerate(figures)},
            table_indices={id(table): i for i, table in enumerate(self._list_blocks(Table))},
            get_id=id,
            get_type_name=lambda block: type(block).__name__,
            data=drawing.to_page_json(self._build_script_data(figures)),
        )

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write the page, whole or not at all, and never over a file that the audit reads."""
        return write_atomically(path, self.to_html(), self._inputs)

    def _repr_html_(self) -> str:
        # A frame keeps the page's styles and scripts apart from the notebook's.
        return (
            f'<iframe srcdoc="{html.escape(self.to_html())}" title="{html.escape(self.title)}" '
            'style="width: 100%; height: 850px; border: 0"></iframe>'
        )

    def __repr__(self) -> str:
        return f"<Report {self.title!r}: save it with .save(path)>"


def _read_asset(name: str) -> str:
    return (_ASSETS / name).read_text(encoding="utf-8")


def _render_template(name: str, **values: object) -> str:
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    return environment.from_string(_read_asset(name)).render(values)


def render_report(
    by_group: Mapping[str, ReportResults],
    title: str | None,
    unit: str | None,
    input_paths: Collection[Path],
) -> Report:
    """Return the page that opens with the first group, and refuses to overwrite `input_paths`."""
    reports = {}
    for label, results in by_group.items():
        tables = results.leading.exported_tables
        calls = {name: x for each in results.leading.calls.values() for name, x in each.items()}
        views = layout.list_views(results, unit)
        reports[label] = Report(title or "Model report", tables, calls, views, input_paths)
    return replace(next(iter(reports.values())), _groups=reports)

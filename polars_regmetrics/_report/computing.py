"""Runs the tasks of all sections in step, so that they share their passes over the rows."""

from collections import defaultdict
from dataclasses import replace
from functools import partial
from typing import Literal

from polars_regmetrics._analysis.base.context import AnalysisContext
from polars_regmetrics._analysis.base.estimation import assumptions
from polars_regmetrics._analysis.base.row_selection import NoScorableRowError
from polars_regmetrics._analysis.base.row_sql import build_row_sql, select_rows
from polars_regmetrics._core.columns import list_columns
from polars_regmetrics._core.errors import InputError
from polars_regmetrics._core.schema import resolve_column
from polars_regmetrics._definition.metric import Metric
from polars_regmetrics._engine.binning.sql import format_identifier
from polars_regmetrics._report import data_checks, groups
from polars_regmetrics._report.calls import PageTable
from polars_regmetrics._report.finding_selection import FindingSelector, count_overlaps
from polars_regmetrics._report.inputs import ReportInputs
from polars_regmetrics._report.layout import SECTIONS, Section
from polars_regmetrics._report.options import MAX_DETAILED_MODELS, ReportOptions
from polars_regmetrics._report.results import MetricResults, ReportResults
from polars_regmetrics._report.sections.worst_segments import find_segments

type _SectionTables = dict[str, list[PageTable]]


def _compute_section(inputs: ReportInputs, section: Section) -> _SectionTables:
    """Return the tables of `section`, by the name of the selected metric."""
    if not section.is_by_metric:
        tables = list(section.compute_tables(inputs))
        return dict.fromkeys(inputs.metrics, tables)
    by_metric = inputs.all_models.map_tasks(
        lambda metric: list(section.compute_tables(inputs, metric)), inputs.metrics.values()
    )
    return dict(zip(inputs.metrics, by_metric, strict=True))


def _compute_metric_results(inputs: ReportInputs) -> dict[str, MetricResults]:
    context = inputs.all_models
    sections = [each for each in SECTIONS if context.provider.has_rows or not each.needs_rows]
    by_section, overlaps = context.run_tasks(
        partial(context.map_tasks, partial(_compute_section, inputs), sections),
        lambda: count_overlaps(context, find_segments(inputs).values()),
    )
    row_sql = build_row_sql(inputs.rows)

    def gather_results(metric: Metric) -> MetricResults:
        tables, exported, calls = {}, {}, defaultdict[str, dict[str, str]](dict)
        for section, by_metric in zip(sections, by_section, strict=True):
            for name, table, call, own_sql in by_metric[metric.name]:
                tables[name], exported[name] = table, (own_sql or row_sql).restrict_table(table)
                calls[section.id] |= {name: call} if call else {}
        names = inputs.detailed_models.roles.models
        selector = FindingSelector(inputs, metric, tables, overlaps)
        selected, decision = context.run_tasks(
            partial(context.map_tasks, selector.select_findings, names),
            partial(inputs.decide_model, metric, tables),
        )
        findings = dict(zip(names, selected, strict=True))
        if decision.start is not None:
            tables["recent_leaderboard"] = exported["recent_leaderboard"] = (
                decision.ranking.leaderboard
            )
        return MetricResults(
            metric, tables, exported, calls, inputs.rankings[metric.name], decision, findings
        )

    results = context.map_tasks(gather_results, inputs.metrics.values())
    return dict(zip(inputs.metrics, results, strict=True))


def _prefetch_profiles(inputs: ReportInputs) -> None:
    """Request the profiles that sections will need, while the metrics are still being chosen."""
    context, roles = inputs.all_models, inputs.all_models.roles
    columns = [*roles.point_columns.values(), *list_columns(roles.weight)]
    if (
        roles.actual is None
        or not context.provider.has_rows
        or len(roles.models) > MAX_DETAILED_MODELS
    ):
        columns = []
    context.run_tasks(
        lambda: inputs.segment_columns,
        *(partial(context.get_numeric_profile, column) for column in columns),
    )


def compute_reports(
    context: AnalysisContext, options: ReportOptions, by: str | Literal[False] | None
) -> dict[str, ReportResults]:
    """Return the results of each group by its label. See `Audit.report`."""
    if by is None or by is False:
        try:
            inputs = ReportInputs(context, options)
        except NoScorableRowError:
            if by is False or (by := groups.find_separating_column(context)) is None:
                raise
        else:
            is_searched = by is None and inputs.rows.skipping_models
            if not (by := groups.find_separating_column(context) if is_searched else None):
                return {"": _compute_report(inputs)}

    def compute_group(where: str) -> ReportResults | NoScorableRowError:
        try:
            inputs = ReportInputs(select_rows(where, context), replace(options, where=where))
        except NoScorableRowError as error:
            return error
        if inputs.rows.counts.used < options.min_rows:
            return NoScorableRowError(
                f"Under {options.min_rows} rows can be scored, so it is not shown."
            )
        return _compute_report(inputs)

    conditions = groups.list_groups(context, by)
    found = dict(
        zip(conditions, context.map_tasks(compute_group, conditions.values()), strict=True)
    )
    notes = [f"Where {label}: {x}" for label, x in found.items() if isinstance(x, InputError)]
    results = {label: x for label, x in found.items() if isinstance(x, ReportResults)}
    if not results:
        raise InputError(" ".join(notes) or "No row can be scored: the data has no rows.")
    ordered = sorted(results.items(), key=lambda item: -len(item[1].scored_models))
    return {label: replace(x, omissions=[*x.omissions, *notes]) for label, x in ordered}


def _compute_report(inputs: ReportInputs) -> ReportResults:
    context, rows, options = inputs.all_models, inputs.rows, inputs.options
    by_metric, dependence, warning, excluded_groups, pooled_models, _ = context.run_tasks(
        partial(_compute_metric_results, inputs),
        partial(assumptions.get_dependence_names, context),
        partial(assumptions.check_unit_count, context),
        partial(data_checks.find_excluded_groups, rows, options.min_rows),
        partial(data_checks.find_pooled_models, context, options.min_rows),
        partial(_prefetch_profiles, inputs),
    )
    roles, has_rows = context.roles, context.provider.has_rows
    actual_name = None if roles.actual is None else resolve_column(context.schema, roles.actual)[0]
    return ReportResults(
        options=options,
        choice=inputs.choice,
        by_metric=by_metric,
        headline_metrics=inputs.headline_metrics,
        models=list(inputs.detailed_models.roles.models),
        scored_models=list(rows.is_skipped),
        row_counts=rows.counts,
        row_sql=build_row_sql(rows),
        split_sql=format_identifier(options.split) if isinstance(options.split, str) else None,
        actual_name=actual_name and actual_name.lstrip("§"),
        is_weighted=roles.weight is not None,
        omitted_titles=[each.title for each in SECTIONS if each.needs_rows and not has_rows],
        omissions=inputs.omissions,
        backtest=roles.backtest,
        segment_names=inputs.segment_names,
        exclusion_reasons=inputs.segment_columns.exclusion_reasons,
        dependence=dependence,
        unit_count_warning=warning,
        excluded_groups=excluded_groups,
        pooled_models=pooled_models,
    )

"""A whole report as finished tables and decisions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import polars as pl

from polars_regmetrics._analysis.base.estimation import assumptions
from polars_regmetrics._analysis.base.row_selection import RowCounts
from polars_regmetrics._analysis.base.row_sql import RowSql
from polars_regmetrics._core.roles import Backtest
from polars_regmetrics._definition.metric import Metric
from polars_regmetrics._report import data_checks
from polars_regmetrics._report.finding_selection import ModelFindings
from polars_regmetrics._report.leaderboard import Decision, Ranking
from polars_regmetrics._report.metric_choice import MetricChoice
from polars_regmetrics._report.options import ReportOptions


@dataclass(frozen=True)
class MetricResults:
    """What the page shows while `metric` is selected."""

    metric: Metric
    tables: Mapping[str, pl.DataFrame]
    """By name. A table is absent where its section does not apply."""
    exported_tables: Mapping[str, pl.DataFrame]
    """The same, with a `where` that also selects the rows used."""
    calls: Mapping[str, Mapping[str, str]]
    """By section's id and table's name, the public call that returns the table."""
    ranking: Ranking
    decision: Decision
    findings: Mapping[str, ModelFindings]
    """By model."""


@dataclass(frozen=True)
class ReportResults:
    """All that a page shows. It has no access to the rows."""

    options: ReportOptions
    choice: MetricChoice
    by_metric: Mapping[str, MetricResults]
    """The leading metric comes first."""
    headline_metrics: Mapping[str, Metric]
    models: Sequence[str]
    """The models that are shown in detail, in the audit's order."""
    scored_models: Sequence[str]
    row_counts: RowCounts
    row_sql: RowSql
    split_sql: str | None
    """The split, if it is a column."""
    actual_name: str | None
    is_weighted: bool
    omitted_titles: Sequence[str]
    """The sections that need rows, where the data has only sums."""
    omissions: Sequence[str]
    backtest: Backtest
    segment_names: Sequence[str]
    exclusion_reasons: Mapping[str, str]
    dependence: assumptions.DependenceNames
    unit_count_warning: str | None
    excluded_groups: Sequence[data_checks.ExcludedGroups]
    pooled_models: Sequence[data_checks.PooledModels]

    @property
    def leading(self) -> MetricResults:
        """The results of the metric that the page opens with."""
        return self.by_metric[self.choice.leading.name]

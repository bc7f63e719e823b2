"""`Audit`: one method for each analysis."""

import html
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import polars as pl

from polars_regmetrics._analysis.base.row_sql import select_rows
from polars_regmetrics._core.columns import Column, Columns
from polars_regmetrics._core.errors import InputError, format_names
from polars_regmetrics._core.output import check_output_path
from polars_regmetrics._definition.metric import Metric
from polars_regmetrics._definition.naming import (
    MetricLike,
    Metrics,
    resolve_metric,
    resolve_metrics,
    resolve_optional_metric,
)
lazy from polars_regmetrics._analysis.base import defaults
lazy from polars_regmetrics._analysis.base.context import AnalysisContext
lazy from polars_regmetrics._analysis.base.estimation.assumptions import describe_assumptions
lazy from polars_regmetrics._analysis.base.row_sql import select_complete_rows
lazy from polars_regmetrics._analysis.explaining.compute_calibration import compute_calibration
lazy from polars_regmetrics._analysis.explaining.decompose_change import decompose_change
lazy from polars_regmetrics._analysis.explaining.decompose_score import decompose_score
lazy from polars_regmetrics._analysis.explaining.diagnose import Preferences, describe_errors
lazy from polars_regmetrics._analysis.incidents.find_incidents import find_incidents
lazy from polars_regmetrics._analysis.incidents.space import IncidentOptions
lazy from polars_regmetrics._analysis.saving import save_state
lazy from polars_regmetrics._analysis.scoring.check import check_condition
lazy from polars_regmetrics._analysis.scoring.compare import compare_models
lazy from polars_regmetrics._analysis.scoring.evaluate import evaluate_metrics
lazy from polars_regmetrics._analysis.scoring.rank_models import rank_models
lazy from polars_regmetrics._analysis.scoring.split_gap import compare_splits
lazy from polars_regmetrics._analysis.scoring.worst_rows import find_worst_rows
lazy from polars_regmetrics._analysis.segments.control import list_control_names
lazy from polars_regmetrics._analysis.segments.find_degraded_segments import find_degraded_segments
lazy from polars_regmetrics._analysis.segments.listing import evaluate_segments
lazy from polars_regmetrics._analysis.segments.search import SearchOptions
lazy from polars_regmetrics._analysis.segments.worst_segments import find_worst_segments
lazy from polars_regmetrics._analysis.temporal.detect_changes import detect_changes
lazy from polars_regmetrics._analysis.temporal.over_time import evaluate_periods
lazy from polars_regmetrics._audit.levels import evaluate_levels
lazy from polars_regmetrics._audit.runner import AnalysisRunner
lazy from polars_regmetrics._io.incident_log import read_incidents
lazy from polars_regmetrics._io.state_files import write_state
lazy from polars_regmetrics._report.computing import compute_reports
lazy from polars_regmetrics._report.document import Report, render_report
lazy from polars_regmetrics._report.options import ReportOptions

type _Selection = partial[AnalysisContext]


class Audit:
    """Analyses of one table of predictions. Create one with `prm.audit` or `df.reg.audit`.

    Each analysis but `report` and `save_state` returns a DataFrame in a stable order.

    Examples:
        >>> pl.DataFrame({"y": [10, 20], "pred": [12, 16]}).reg.audit(actual="y", predicted="pred")
        <Audit actual='y', predicted=['pred']; rows are treated as independent>
    """

    def __init__(self, runner: AnalysisRunner, selections: Sequence[_Selection] = ()) -> None:
        self._runner, self._selections = runner, selections

    def _describe_roles(self) -> tuple[dict[str, str], str]:
        """Return the columns of each role, and the assumptions."""
        roles = self._runner.roles
        try:
            roles, assumption = self._run(lambda c: (c.roles, describe_assumptions(c)))
        except InputError as error:
            assumption = str(error)
        parts = {} if roles.actual is None else {"actual": _format_column(roles.actual)}
        parts["error" if roles.actual is None else "predicted"] = str(list(roles.models))
        if roles.weight is not None:
            parts["weight"] = _format_column(roles.weight)
        return parts, assumption

    def __repr__(self) -> str:
        parts, assumption = self._describe_roles()
        return f"<Audit {', '.join(map('='.join, parts.items()))}; {assumption}>"

    def _repr_html_(self) -> str:
        parts, assumption = self._describe_roles()
        rows = "".join(
            f'<tr><th>{name}</th><td style="text-align: left">{html.escape(text)}</td></tr>'
            for name, text in (parts | {"assumptions": assumption}).items()
        )
        return f"<table><caption>Audit</caption>{rows}</table>"

    def _resolve_labels(self, *arguments: Any) -> list[Any]:
        """Return `arguments`, with the column's name for a pandas label such as 0."""
        return list(map(self._runner.source.resolve_labels, arguments))

    def _list_segment_keys(self, columns: Columns) -> Columns:
        return self._runner.source.list_code_names() if columns is None else columns

    def _run[T](self, analyze: Callable[[AnalysisContext], T], *keys: Columns) -> T:
        """Return the result of `analyze`, which groups by the columns in `keys`."""
        columns = (x for key in keys for x in (key if isinstance(key, list | tuple) else [key]))
        names = [
            x if isinstance(x, str) else x.meta.output_name()
            for x in columns
            if isinstance(x, str) or (isinstance(x, pl.Expr) and x.meta.is_column())
        ]

        def analyze_selection(context: AnalysisContext) -> T:
            for select in self._selections:
                context = select(context)
            return analyze(context)

        return self._runner.run_analysis(analyze_selection, names)

    def select_models(self, names: str | Sequence[str]) -> Audit:
        """Return an audit of some of the models.

        Args:
            names: The models to keep, in their new order.

        Returns:
            An `Audit` of the same rows.

        Raises:
            InputError: `names` is empty, or has an unknown model.

        Examples:
            >>> errors = pl.DataFrame({"old": [5, -7], "new": [1, -3]})
            >>> audit = errors.reg.audit(error=["old", "new"])
            >>> audit.select_models("new").evaluate()["predicted", "mae"].rows()
            [('new', 2.0)]
        """
        names = [names] if isinstance(names, str) else names
        if not (isinstance(names, Sequence) and names):
            raise InputError(
                f"names is {names!r}. Pass some of {format_names(self._runner.roles.models)}."
            )
        for name in names:
            self._runner.roles.get_model(name, "model")
        return Audit(self._runner, [*self._selections, partial(_select_models, [*names])])

    def select_rows(self, where: str) -> Audit:
        """Return an audit of some rows, with the roles and the scales of the whole table.

        Args:
            where: A SQL condition, such as the `where` of a segment or an incident.

        Returns:
            An `Audit`. The `where` of its segments also selects these rows.

        Raises:
            InputError: On an analysis, `where` is no condition on the table's columns.

        Examples:
            >>> errors = pl.DataFrame({"err": [5, -7], "shop": ["a", "b"]})
            >>> errors.reg.audit(error="err").select_rows("shop = 'b'").evaluate()["mae"].item()
            7.0
        """
        return Audit(self._runner, [*self._selections, partial(select_rows, where)])

    def select_complete_rows(
        self, split: Column | None = None, reference: object = "train"
    ) -> Audit:
        """Return an audit of the rows that a report uses: those that every model can be scored on.

        A row needs a finite actual, weight and prediction of each model. A model without any
        prediction is dropped. Each analysis of the result first counts these rows.

        Args:
            split: A column whose `reference` rows are dropped too.
            reference: The value of `split` that marks the training rows.

        Returns:
            An `Audit`. The `where` of its segments also selects these rows.

        Raises:
            InputError: On an analysis, no row is complete, or none has the value `reference`.

        Examples:
            >>> errors = pl.DataFrame({"old": [5, -7], "new": [1, None]})
            >>> audit = errors.reg.audit(error=["old", "new"]).select_complete_rows()
            >>> audit.evaluate()["predicted", "n", "mae"].rows()
            [('old', 1, 5.0), ('new', 1, 1.0)]
        """
        (split,) = self._resolve_labels(split)
        select = partial(select_complete_rows, split, reference)
        return Audit(self._runner, [*self._selections, select])

    def evaluate(
        self, by: Columns = None, *, metrics: Metrics | None = None, ci: float | None = None
    ) -> pl.DataFrame:
        """Compute metrics for each group and model.

        Args:
            by: Names or expressions to group by.
            metrics: Names such as "pinball:0.9", `Metric` objects, or a mapping from output name to
                either. By default mae, rmse, bias and, where there are actuals, r2; mase with a
                history; crps for samples; and wis, a coverage and, with a history, scaled_pinball
                for quantile forecasts.
            ci: A confidence level such as 0.95, which adds `<metric>_lo` and `<metric>_hi`.

        Returns:
            The keys, `predicted`, `n`, `n_missing`, `n_unpredicted`, the metrics and, with
            `series`, `n_series`.

        Raises:
            InputError: A column or a metric is unknown, or a metric needs a role that is absent.

        Examples:
            >>> frame = pl.DataFrame({"y": [10, 20, 30], "pred": [12, 16, None]})
            >>> frame.reg.audit(actual="y", predicted="pred").evaluate(metrics="mae").to_dicts()
            [{'predicted': 'pred', 'n': 2, 'n_missing': 0, 'n_unpredicted': 1, 'mae': 3.0}]
        """
        (by,) = self._resolve_labels(by)
        return self._run(lambda c: evaluate_metrics(c, by, _choose_metrics(c, metrics), ci), by)

    def compare(
        self,
        baseline: str,
        *,
        by: Columns = None,
        metric: MetricLike | None = None,
        ci: float = 0.95,
    ) -> pl.DataFrame:
        """Compare each other model with `baseline`, paired on the rows that both predicted.

        Args:
            baseline: The name of a model.
            by: Names or expressions to group by.
            metric: Any metric but an extreme. By default, crps for samples, wis for
                quantile forecasts, rmse where at least half of the actuals are 0, and otherwise
                mae. With a history, scaled_pinball, rmsse and mase replace the last three.
            ci: The confidence level of the intervals and the verdicts.

        Returns:
            The keys, `predicted`, `baseline`, `n`, `n_unpredicted`, `value`, `baseline_value`,
            `diff` with its interval, `p_value`, `q_value`, `verdict`, `ratio`, `metric` and, for a
            positive loss, `ratio_lo` and `ratio_hi`. The verdict is "better", "worse", "unclear",
            or "incomplete" if the winner skipped rows.

        Raises:
            InputError: `baseline` is unknown or the only model, or `metric` is an extreme.

        Examples:
            >>> errors = pl.DataFrame({"old": [5, -6, 7, -5] * 5, "new": [1, -2, 1, -2] * 5})
            >>> errors.reg.audit(error=["old", "new"]).compare("old")["diff", "verdict"].row(0)
            (-4.25, 'better')
        """
        by, baseline = self._resolve_labels(by, baseline)
        resolved = resolve_optional_metric(metric)
        return self._run(lambda c: compare_models(c, baseline, by, resolved, ci), by)

    def rank_models(
        self,
        metric: MetricLike | None = None,
        *,
        by: Columns = None,
        baseline: str | None = None,
        ci: float = 0.95,
    ) -> pl.DataFrame:
        """Rank the models by comparing every pair, each on the rows that both predicted.

        Args:
            metric: As in `compare`.
            by: Names or expressions to group by.
            baseline: The model whose `relative_skill` is 1.
            ci: The confidence level of the best set.

        Returns:
            The keys, `predicted`, `metric`, `rank`, `n`, `n_unpredicted`, `value`,
            `relative_skill`, `mean_rank`, `win_rate` and `in_best_set`, the best model first.

        Raises:
            InputError: `baseline` is unknown, `metric` is an extreme, or there are over
                60 models.

        Examples:
            >>> errors = pl.DataFrame({"old": [5, -6, 7, -5] * 5, "new": [1, -2, 1, -2] * 5})
            >>> ranking = errors.reg.audit(error=["old", "new"]).rank_models()
            >>> ranking["predicted", "in_best_set"].rows()
            [('new', True), ('old', False)]
        """
        by, baseline = self._resolve_labels(by, baseline)
        resolved = resolve_optional_metric(metric)
        return self._run(lambda c: rank_models(c, resolved, by, baseline, ci), by)

    def evaluate_levels(
        self, levels: Sequence[Columns], *, metrics: Metrics | None = None, ci: float | None = None
    ) -> pl.DataFrame:
        """Compute metrics at each level of a hierarchy, on the sums of its series.

        Args:
            levels: Lists of columns. `[]` is the total.
            metrics: As in `evaluate`. They score the sums of the point predictions.
            ci: As in `evaluate`.

        Returns:
            `level`, which is "total" or the columns joined by "/", and the columns of `evaluate`.

        Raises:
            InputError: The audit has no `series` or time, a series has two values of a level, or
                the audit is one of `select_complete_rows`.

        Examples:
            >>> frame = pl.DataFrame({"shop": ["a", "b"], "week": 1, "y": [10, 20], "p": [13, 19]})
            >>> audit = frame.reg.audit(actual="y", predicted="p", series="shop", time="week")
            >>> audit.evaluate_levels([[], ["shop"]])["level", "bias", "rmse"].row(0)
            ('total', -2.0, 2.0)
        """
        if any(select.func is select_complete_rows for select in self._selections):
            raise InputError("evaluate_levels sums all rows. Call it without select_complete_rows.")

        def evaluate_sums(context: AnalysisContext) -> pl.DataFrame:
            context.require_rows("evaluate_levels")
            names = defaults.list_point_metrics(context.roles) if metrics is None else metrics
            return evaluate_levels(self._runner, context.roles, levels, resolve_metrics(names), ci)

        return self._run(evaluate_sums)

    def over_time(
        self,
        every: str | float | None = None,
        *,
        by: Columns = None,
        metrics: Metrics | None = None,
        ci: float | None = 0.95,
    ) -> pl.DataFrame:
        """Compute metrics for each period.

        Args:
            every: A period such as "1w" or "1mo", or a number for a numeric time. By default, one
                that suits the span.
            by: Names or expressions to group by.
            metrics: As in `evaluate`.
            ci: The confidence level, or None for no intervals.

        Returns:
            `period`, `partial` and the columns of `evaluate`. `partial` marks a first or last
            period that the data does not cover completely, and one whose actuals are pending.

        Raises:
            InputError: The data has no time column or several, or `every` does not suit it.

        Examples:
            >>> errors = pl.DataFrame({"step": [0, 1, 2, 3], "err": [1, -1, 4, 2]})
            >>> errors.reg.audit(error="err", time="step").over_time(2)["period", "mae"].rows()
            [(0, 1.0), (2, 3.0)]
        """
        (by,) = self._resolve_labels(by)
        return self._run(
            lambda c: evaluate_periods(c, every, by, _choose_metrics(c, metrics), ci), by
        )

    def detect_changes(
        self, metric: MetricLike | None = None, *, by: Columns = None, fdr: float = 0.05
    ) -> pl.DataFrame:
        """Find the steps, trends and spikes in a metric over time.

        Args:
            metric: As in `compare`.
            by: Names or expressions to group by.
            fdr: The false discovery rate over all groups and models.

        Returns:
            The keys, `predicted`, `metric`, `kind`, `start`, `end`, `n`, `value`,
            `reference_value` and `q_value`, with a row for each change. A "step" is compared with
            the level before it, a "spike" with the times around it, and the last quarter of a
            "trend" with its first. A "mix" is any of these that is due to series coming or going.

        Raises:
            InputError: The data has no time column or several, or `metric` is an extreme.

        Examples:
            >>> errors = pl.DataFrame({"day": range(60), "err": [3, 4, 5] * 15 + [50, 60, 70] * 5})
            >>> changes = errors.reg.audit(error="err", time="day").detect_changes()
            >>> changes["kind", "start", "end", "value", "reference_value"].rows()
            [('step', 45, 59, 60.0, 4.0)]
        """
        (by,) = self._resolve_labels(by)
        resolved = resolve_optional_metric(metric)
        return self._run(lambda c: detect_changes(c, resolved, by, fdr), by)

    def find_incidents(
        self,
        columns: Columns = None,
        *,
        metric: MetricLike | None = None,
        depth: int = 2,
        min_ratio: float = 1.1,
        min_rows: int = 30,
        fdr: float = 0.05,
        k: int = 10,
        previous: pl.DataFrame | str | os.PathLike[str] | None = None,
    ) -> pl.DataFrame:
        """Find when and where the errors rose: in all rows, or in a segment.

        Args:
            columns: As in `segments`. An empty list searches only all rows.
            metric: A metric that is built from means. By default, that of `compare` and the bias.
                Rows that lose their predictions are searched for too.
            depth: The largest number of columns to combine.
            min_ratio: The least rise in the loss. For a bias, the least shift is this, less 1,
                times the reference MAE.
            min_rows: An incident has at least so many rows.
            fdr: The chance of any false incident, over all segments and dates of one model.
            k: The largest number of incidents per model, besides the known ones.
            previous: For a daily job, the last result or its path, which may not exist yet. Its
                incidents keep their ids, and any other lasting one is "new".

        Returns:
            `incident_id`, `predicted`, `metric`, `segment`, `columns`, `where`, `start`, `end`,
            `status`, `n`, `value`, `reference_value`, `impact` and `q_value`. Lasting incidents
            have a null `end` and come first, by `impact`.

        Raises:
            InputError: The data has no time column or several, the search is too large, `metric`
                is not built from means, or `previous` is not a table of incidents.

        Examples:
            >>> frame = pl.DataFrame({"day": sorted([*range(30)] * 60), "shop": list("abc") * 600})
            >>> is_broken = (pl.col("shop") == "c") & (pl.col("day") >= 24)
            >>> error = pl.Series([1, -2, 2, -1] * 450) * (1 + 3 * is_broken)
            >>> audit = frame.with_columns(err=error).reg.audit(error="err", time="day")
            >>> audit.find_incidents()["segment", "start", "status", "value"].rows()
            [('shop = c', 24, 'ongoing', 6.0)]
        """
        (columns,) = self._resolve_labels(columns)
        resolved = resolve_optional_metric(metric)
        options = IncidentOptions(depth, min_ratio, min_rows, fdr, k, previous is not None)
        known = None if previous is None else read_incidents(previous)
        return self._run(
            lambda c: find_incidents(c, columns, resolved, options, known),
            self._list_segment_keys(columns),
        )

    def split_gap(
        self,
        split: Column,
        *,
        reference: object = "train",
        by: Columns = None,
        metric: MetricLike = "rmse",
        ci: float = 0.95,
    ) -> pl.DataFrame:
        """Compare each other split with `reference`. "worse" on test rows suggests overfitting.

        Args:
            split: The column that assigns rows to splits.
            reference: The value of `split` to compare with.
            by: Names or expressions to group by.
            metric: Any metric but an extreme.
            ci: The confidence level of the intervals and the verdicts.

        Returns:
            The keys, `predicted`, `split`, `n`, `value`, `reference_value`, `diff` with its
            interval, `ratio`, `verdict`, `q_value`, `metric`, `ratio_lo` and `ratio_hi`.

        Raises:
            InputError: No row has the value `reference`, or `metric` is an extreme.

        Examples:
            >>> errors = pl.DataFrame({"split": ["train", "test"] * 2, "err": [1, 3, -1, -3]})
            >>> errors.reg.audit(error="err").split_gap("split")["split", "ratio"].row(0)
            ('test', 3.0)
        """
        split, by = self._resolve_labels(split, by)
        resolved = resolve_metric(metric)
        return self._run(lambda c: compare_splits(c, split, reference, by, resolved, ci), split, by)

    def segments(
        self,
        columns: Columns = None,
        *,
        depth: int = 1,
        metrics: Metrics | None = None,
        ci: float | None = None,
        min_rows: int = 1,
    ) -> pl.DataFrame:
        """Compute metrics for each value or bin of each column, and for their combinations.

        Args:
            columns: Names or selectors. By default, all that have no role and suit segments; the
                others are logged.
            depth: The largest number of columns to combine.
            metrics: As in `evaluate`.
            ci: As in `evaluate`.
            min_rows: Smaller segments are omitted.

        Returns:
            `segment`, `where`, `columns` and the columns of `evaluate`.
            `df.filter(pl.sql_expr(where))` gives a segment's rows.

        Raises:
            InputError: No column suits segments, or there are too many combinations.

        Examples:
            >>> errors = pl.DataFrame({"shop": ["a", "a", "b"], "err": [1, -3, 5]})
            >>> errors.reg.audit(error="err").segments("shop")["segment", "mae"].rows()
            [('shop = a', 2.0), ('shop = b', 5.0)]
        """
        (columns,) = self._resolve_labels(columns)
        return self._run(
            lambda c: evaluate_segments(
                c, columns, depth, _choose_metrics(c, metrics), ci, min_rows
            ),
            self._list_segment_keys(columns),
        )

    def worst_segments(
        self,
        columns: Columns = None,
        *,
        depth: int = 2,
        metric: MetricLike | None = None,
        baseline: str | None = None,
        k: int = 10,
        min_rows: int = 30,
        fdr: float = 0.05,
        control_for: Columns = None,
    ) -> pl.DataFrame:
        """Find distinct segments where a model is significantly worse than on the other rows.

        Args:
            columns: As in `segments`.
            depth: The largest number of columns to combine.
            metric: As in `compare`. By default, sparse counts are also searched by
                actual_to_expected.
            baseline: A model to compare with on the same rows, instead of the other rows.
            k: The largest number of segments per model.
            min_rows: Smaller segments are not tested.
            fdr: The false discovery rate over all segments searched.
            control_for: Columns, or "predicted" for each model's own prediction. A segment is then
                compared with the other rows that are alike in those.

        Returns:
            `predicted`, `rank`, `segment`, `where`, `columns`, `n`, `value`, `reference_value`,
            `diff` with its interval, `impact`, `q_value`, `metric`, `ratio_lo` and `ratio_hi`. It
            is empty if none passes.

        Raises:
            InputError: The search is too large, or `metric` is an extreme or not finite.

        Examples:
            >>> errors = pl.DataFrame({"shop": list("abc") * 100, "err": [1, 2, 9, 2, 1, 8] * 50})
            >>> errors.reg.audit(error="err").worst_segments()["segment", "value"].rows()
            [('shop = c', 8.5)]
        """
        columns, baseline, control_for = self._resolve_labels(columns, baseline, control_for)
        resolved = resolve_optional_metric(metric)

        def search_segments(context: AnalysisContext) -> pl.DataFrame:
            controls = list_control_names(context.schema, control_for)
            options = SearchOptions(depth, baseline, k, min_rows, fdr, controls)
            return find_worst_segments(context, columns, resolved, options)

        return self._run(search_segments, self._list_segment_keys(columns), control_for)

    def compute_calibration(
        self,
        by: Columns = None,
        *,
        bin_count: int = 10,
        baseline: str | None = None,
        ci: float | None = 0.95,
    ) -> pl.DataFrame:
        """Compute actual against expected in bins of equal weight, which keep ties together.

        Args:
            by: Names or expressions to group by. Each group has its own bins.
            bin_count: The largest number of bins, up to 1,000.
            baseline: A model. The bins are then cut on each other model's ratio to it, instead of
                on the prediction, which gives a double lift.
            ci: The confidence level, or None for null intervals.

        Returns:
            The keys, `predicted`, `bin` from 1, `n`, `weight`, `mean_predicted`, `mean_actual` with
            its interval and, with a baseline, `mean_baseline`.

        Raises:
            InputError: The audit has no actuals or no point prediction, or `baseline` is unknown.

        Examples:
            >>> frame = pl.DataFrame({"y": [0, 1, 2, 6], "p": [1, 1, 3, 3]})
            >>> bins = frame.reg.audit(actual="y", predicted="p").compute_calibration(bin_count=2)
            >>> bins["bin", "mean_predicted", "mean_actual"].rows()
            [(1, 1.0, 0.5), (2, 3.0, 4.0)]
        """
        by, baseline = self._resolve_labels(by, baseline)
        return self._run(lambda c: compute_calibration(c, by, bin_count, baseline, ci), by)

    def decompose_score(self, metric: MetricLike = "mse", *, by: Columns = None) -> pl.DataFrame:
        """Split a score into miscalibration minus discrimination plus uncertainty.

        Miscalibration is what an increasing transformation of the predictions would remove.
        Discrimination is what they then gain over the best constant, whose score is uncertainty.

        Args:
            metric: mse, a deviance, mae, pinball or asymmetric_mae.
            by: Names or expressions to group by.

        Returns:
            The keys, `predicted`, `metric`, `score`, `miscalibration`, `discrimination` and
            `uncertainty`.

        Raises:
            InputError: The audit has no actuals, or `metric` is another one.

        Examples:
            >>> frame = pl.DataFrame({"y": [0, 2, 4, 6], "p": [2, 2, 6, 6]})
            >>> frame.reg.audit(actual="y", predicted="p").decompose_score().row(0)
            ('p', 'mse', 2.0, 1.0, 4.0, 5.0)
        """
        (by,) = self._resolve_labels(by)
        resolved = resolve_metric(metric)
        return self._run(lambda c: decompose_score(c, resolved, by), by)

    def decompose_change(
        self,
        split: Column,
        reference: object,
        by: Columns,
        *,
        metric: MetricLike | None = None,
        ci: float = 0.95,
    ) -> pl.DataFrame:
        """Split the change in a metric into a changed mix of groups, and changes within groups.

        Args:
            split: The column that assigns rows to periods or splits.
            reference: The value of `split` to compare with.
            by: Names or expressions that give the groups.
            metric: A metric that is built from means. By default, as in `compare`.
            ci: The confidence level of the intervals.

        Returns:
            `predicted`, `split`, the keys, `metric`, `share`, `reference_share`, `value`,
            `reference_value`, `mix_effect`, `rate_effect` with its interval, `q_value`, `ratio_lo`
            and `ratio_hi`. The effects of one model and split add up to its overall change.

        Raises:
            InputError: No row has the value `reference`, or `metric` is not built from means.

        Examples:
            >>> errors = pl.DataFrame(
            ...     {"year": [1, 1, 2, 2, 2, 2], "shop": list("ababbb"), "err": [1, 3, 1, 3, 3, 3]}
            ... )
            >>> effects = errors.reg.audit(error="err").decompose_change("year", 1, "shop")
            >>> effects.select(pl.col("mix_effect", "rate_effect").sum().round(9)).row(0)
            (0.5, 0.0)
        """
        split, by = self._resolve_labels(split, by)
        resolved = resolve_optional_metric(metric)
        return self._run(
            lambda c: decompose_change(c, split, reference, by, resolved, ci), split, by
        )

    def find_degraded_segments(
        self,
        split: Column,
        reference: object,
        columns: Columns = None,
        *,
        depth: int = 2,
        metric: MetricLike | None = None,
        k: int = 10,
        min_rows: int = 30,
        fdr: float = 0.05,
        control_for: Columns = None,
    ) -> pl.DataFrame:
        """Find distinct segments where a model is significantly worse than on the reference rows.

        A segment that is worse only through a changed mix in `columns` is not reported.

        Args:
            split: The column that assigns rows to periods or splits.
            reference: The value of `split` to compare with.
            columns: As in `segments`. The default also omits the split and the time.
            depth: The largest number of columns to combine.
            metric: As in `compare`.
            k: The largest number of segments per split and model.
            min_rows: A segment needs this many rows in both splits.
            fdr: The false discovery rate over all segments and splits.
            control_for: More columns, or "predicted", whose changed mix is no degradation.

        Returns:
            `split`, the columns of `worst_segments`, and `reweighted`. `reference_value` is the
            same segment's value on the reference rows. If `reweighted`, both values are at an equal
            mix, because an easier mix hides the degradation.

        Raises:
            InputError: No row has the value `reference`, there are over 50 other splits, the
                search is too large, or `metric` is an extreme.

        Examples:
            >>> errors = pl.DataFrame(
            ...     {
            ...         "year": [1] * 200 + [2] * 200,
            ...         "shop": list("aabb") * 100,
            ...         "err": [1, 2, 8, 9] * 50 + [4, 5, 8, 9] * 50,
            ...     }
            ... )
            >>> found = errors.reg.audit(error="err").find_degraded_segments("year", 1)
            >>> found["segment", "value", "reference_value"].rows()
            [('shop = a', 4.5, 1.5)]
        """
        split, columns, control_for = self._resolve_labels(split, columns, control_for)
        resolved = resolve_optional_metric(metric)

        def search_segments(context: AnalysisContext) -> pl.DataFrame:
            controls = list_control_names(context.schema, control_for)
            options = SearchOptions(depth, None, k, min_rows, fdr, controls)
            return find_degraded_segments(context, split, reference, columns, resolved, options)

        return self._run(search_segments, split, self._list_segment_keys(columns), control_for)

    def diagnose(
        self,
        by: Columns = None,
        *,
        large_errors_catastrophic: bool = False,
        outliers_are_noise: bool | None = None,
        needs_plain_units: bool = False,
    ) -> pl.DataFrame:
        """Describe the shape of the errors, and recommend a metric.

        Args:
            by: Names or expressions to group by.
            large_errors_catastrophic: One large error costs more than many small ones.
            outliers_are_noise: Whether the largest errors are faults in the data, if known.
            needs_plain_units: Readers need the plain average error.

        Returns:
            The keys, `predicted`, `n`, statistics of the errors, `recommended` and `reasons`.

        Raises:
            InputError: No model has a point prediction.

        Examples:
            >>> errors = pl.DataFrame({"err": [1, -1] * 10 + [50]})
            >>> errors.reg.audit(error="err").diagnose(outliers_are_noise=True)["recommended"][0]
            'mae'
        """
        (by,) = self._resolve_labels(by)
        preferences = Preferences(large_errors_catastrophic, outliers_are_noise, needs_plain_units)
        return self._run(lambda context: describe_errors(context, by, preferences), by)

    def worst_rows(self, k: int = 20) -> pl.DataFrame:
        """Find each model's largest absolute errors. NaN comes first.

        Args:
            k: The number of rows per model.

        Returns:
            `predicted`, `error`, and the input row as the struct `row`.

        Raises:
            InputError: No model has a point prediction, or `k` is not a positive integer.

        Examples:
            >>> errors = pl.DataFrame({"id": [1, 2, 3], "err": [2, -9, 4]})
            >>> errors.reg.audit(error="err").worst_rows(1).row(0)
            ('err', -9.0, {'id': 2, 'err': -9})
        """
        return self._run(lambda context: find_worst_rows(context, k))

    def check(
        self, require: str, *, by: Columns = None, metrics: Metrics | None = None, ci: float = 0.95
    ) -> pl.DataFrame:
        """Test whether each group and model meets a condition. It fails closed.

        A null or NaN value, or no rows, do not pass. Nor do unpredicted rows, unless the condition
        names `n_unpredicted`. Unless it names `n_missing`, neither do more left-out rows than used
        ones, or a null error in an audit of errors.

        Args:
            require: A SQL condition on metrics and their bounds, such as "mae_hi <= 12".
            by: Names or expressions to group by.
            metrics: Further names that the condition can use.
            ci: The confidence level of the bounds.

        Returns:
            The columns of `evaluate`, and `passed`.

        Raises:
            InputError: `require` is not a Boolean SQL expression of known metrics.

        Examples:
            >>> errors = pl.DataFrame({"shop": ["a", "b"], "err": [1, -5]})
            >>> errors.reg.audit(error="err").check("mae <= 2", by="shop")["passed"].to_list()
            [True, False]
        """
        (by,) = self._resolve_labels(by)
        by_name = resolve_metrics(metrics or ())
        return self._run(lambda c: check_condition(c, require, by, by_name, ci), by)

    def save_state(
        self,
        path: str | os.PathLike[str],
        *,
        by: Columns = None,
        every: str | float | None = None,
        metrics: Metrics | None = None,
    ) -> Path:
        """Save sums by group and period, which `prm.load_state` audits without the rows.

        Args:
            path: The Parquet file to write, whole or not at all.
            by: Names or expressions that later questions can group by. The time, and a cluster
                or series key, are always saved.
            every: The resolution of the time. By default "1d", or a numeric time's own values.
            metrics: By default those of `evaluate` and `compare`. They must be built from means or
                extremes.

        Returns:
            The path.

        Raises:
            InputError: A metric cannot be saved, the time is ambiguous, or `path` is an input.

        Examples:
            >>> errors = pl.DataFrame({"shop": ["a", "a", "b"], "err": [1, -3, 5]})
            >>> path = errors.reg.audit(error="err").save_state(tmp / "state.parquet", by="shop")
            >>> pl.read_parquet(path)["shop"].to_list()
            ['a', 'b']
        """
        check_output_path(path, get_input_paths(self))
        source, (by,) = self._runner.source, self._resolve_labels(by)
        named = None if metrics is None else resolve_metrics(metrics)
        cells, manifest = self._run(lambda c: save_state.compute_state(c, by, every, named), by)
        names = [*manifest.key_names, *manifest.detected_series]
        spellings = source.with_key_columns(names).list_spellings(names)
        manifest = replace(manifest, spellings=spellings, is_from_text=source.text_byte_count > 0)
        return write_state(path, cells, manifest.to_json(), get_input_paths(self))

    def report(
        self,
        segments: Columns = None,
        *,
        by: str | Literal[False] | None = None,
        baseline: str | None = None,
        split: Column | None = None,
        reference: object = "train",
        metric: MetricLike | None = None,
        min_rows: int = 10,
        title: str | None = None,
        unit: str | None = None,
    ) -> Report:
        """Build one offline page: how wrong the models are, where, and what is significant.

        Args:
            segments: The columns to break the errors down by. By default, up to six without a role.
            by: A column of up to 12 labels that must not be pooled, each of which gets its own
                view. By default, one whose labels differ tenfold in scale and in the models
                that they have. False pools all rows.
            baseline: The model to compare with. By default, the leader.
            split: A column whose `reference` rows are only compared with the others.
            reference: The value of `split` that marks the training rows.
            metric: The metric that the page opens with. By default as in `compare`, but wape
                instead of mae where the actuals and the errors differ widely in size.
            min_rows: Smaller segments are pooled as "other".
            title: The page's heading.
            unit: The target's unit, such as "min" or "$".

        Returns:
            A `Report`, with the page, its tables and its charts.

        Raises:
            InputError: No row can be scored, or `metric` is an extreme.

        Examples:
            >>> errors = pl.DataFrame({"old": [5, -6, 7, -5] * 5, "new": [1, -2, 1, -2] * 5})
            >>> report = errors.reg.audit(error=["old", "new"]).report()
            >>> report.tables["leaderboard"]["predicted"].to_list()
            ['new', 'old']
        """
        segments, baseline, split = self._resolve_labels(segments, baseline, split)
        (by,) = self._resolve_labels(by) if by is not False else (by,)
        if not (by is None or by is False or isinstance(by, str)):
            raise InputError(
                f"by is {by!r}. Pass the name of one column, or False to pool all rows."
            )
        options = ReportOptions(
            resolve_optional_metric(metric), segments, baseline, split, reference, min_rows
        )
        results = self._run(
            lambda c: compute_reports(c, options, by),
            self._list_segment_keys(segments),
            split,
            by or None,
        )
        return render_report(results, title, unit, get_input_paths(self))


def _format_column(column: Column) -> str:
    return repr(column.lstrip("§") if isinstance(column, str) else column.meta.output_name())


def _choose_metrics(context: AnalysisContext, metrics: Metrics | None) -> Mapping[str, Metric]:
    return (
        defaults.list_default_metrics(context.roles)
        if metrics is None
        else resolve_metrics(metrics)
    )


def _select_models(names: Sequence[str], context: AnalysisContext) -> AnalysisContext:
    return context.select_models({name: context.roles.get_model(name, "model") for name in names})


def run_analysis[T](audit: Audit, analyze: Callable[..., T], *keys: Column) -> T:
    """Return `analyze` of the context of `audit` and of `keys`, which it groups by."""
    resolved = audit._resolve_labels(*keys)
    return audit._run(lambda context: analyze(context, *resolved), *resolved)


def get_input_paths(audit: Audit) -> Collection[Path]:
    """Return the files that `audit` reads."""
    return audit._runner.table.paths


def list_model_names(audit: Audit) -> list[str]:
    """Return the models of `audit`, before any selection."""
    return list(audit._runner.roles.models)

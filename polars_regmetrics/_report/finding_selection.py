"""The findings of a report's first screen. Nothing is a finding unless its test passes."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations, compress, zip_longest
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from polars_regmetrics._analysis.base.context import AnalysisContext
from polars_regmetrics._analysis.base.row_selection import count_rows
from polars_regmetrics._analysis.explaining.binned_change import BinnedChange
from polars_regmetrics._analysis.explaining.decompose_change import is_decomposable
from polars_regmetrics._analysis.scoring.split_gap import compute_contrast_p_value
from polars_regmetrics._analysis.segments.search import RESULT_SCHEMA
from polars_regmetrics._definition.metric import Metric
from polars_regmetrics._inference import testing
from polars_regmetrics._report.inputs import ReportInputs
from polars_regmetrics._report.leaderboard import IS_LASTING
from polars_regmetrics._report.options import CONFIDENCE_LEVEL

type Row = Mapping[str, Any]
type Overlaps = Mapping[frozenset[str], int]
"""The number of rows that two conditions share."""

MIN_MAIN_SHARE = 0.5
"""A cause with this share of a change is its main one."""

_MAX_FINDING_COUNT = 5
_MAX_CHANGE_COUNT = 2
_MAX_SHARED_SHARE = 1 / 3
_MAX_SPECIFIC_SHARE = 0.4
_MIN_RELATIVE_EXCESS = 0.1
_MIN_BROAD_RELATIVE_EXCESS = 0.5
_MIN_LEADING_COVERAGE_GAP = 0.1
_MIN_BIAS_SHARE = 1 / 3  # Of the MAE: the errors in one direction are then twice the others.
_IS_MAJORITY = pl.col("n") > pl.col("n").sum().over("column") / 2
_TABLE_NAMES = frozendict(
    incident="incidents",
    segment="worst_segments",
    regression="worst_segments_vs_baseline",
    overfit="split_gap",
)


@dataclass(frozen=True)
class Finding:
    """One `row` of the table that supports a finding of some `kind`."""

    kind: str
    row: Row


class ModelFindings(NamedTuple):
    """The `findings` about one model under one metric, the largest impact first."""

    findings: Sequence[Finding]
    is_bias_significant: bool | None
    """None where the bias is untested."""
    improvement: Row | None
    """A lasting change for the better."""


def count_overlaps(context: AnalysisContext, found: Iterable[pl.DataFrame]) -> Overlaps:
    """Count the shared rows of the `found` segments of one model and metric that share a column."""
    segments = pl.concat([RESULT_SCHEMA.to_frame(), *found])
    pairs = {
        frozenset((a["where"], b["where"])): None
        for table in segments.partition_by("predicted", "metric")
        for a, b in combinations(table.to_dicts(), 2)
        if not set(a["columns"]).isdisjoint(b["columns"])
    }
    conditions = [pl.all_horizontal(map(pl.sql_expr, sorted(pair))) for pair in pairs]
    counts = count_rows(context, conditions)[1:] if pairs else []
    return dict(zip(pairs, counts, strict=True))


def _is_large_bias(row: Row) -> bool:
    return bool(row.get("mae") and abs(row["bias"]) >= _MIN_BIAS_SHARE * row["mae"])


def _is_concurrent(change: Row, incident: Row) -> bool:
    is_later = incident["end"] is not None and change["start"] > incident["end"]
    return change["end"] >= incident["start"] and not is_later


@dataclass(frozen=True, eq=False)
class FindingSelector:
    """Selects findings from `by_name`, which holds the tables of `metric`."""

    inputs: ReportInputs
    metric: Metric
    by_name: Mapping[str, pl.DataFrame]
    overlaps: Overlaps

    def select_findings(self, model: str) -> ModelFindings:
        """Return the findings about `model`. One false discovery rate holds over all kinds."""
        families = self._list_families(model)
        q_values = {kind: table["q_value"].to_numpy() for kind, table in families.items()}
        passed = testing.select_discoveries(q_values, 1 - CONFIDENCE_LEVEL)
        found = defaultdict[str, list[Finding]](list)
        for kind, table in families.items():
            found[kind] = [Finding(kind, row) for row in compress(table.to_dicts(), passed[kind])]
        incidents = found["incident"][:_MAX_CHANGE_COUNT]
        changes = found["change"] + found["bias change"]
        improvements = (
            x.row for x in found["change"] if not x.row["is_worse"] and x.row["is_lasting"]
        )
        # An incident also shows as a change of all rows, and as a segment over all dates.
        changes = [
            each
            for each in changes
            if each.row["is_worse"] and not any(_is_concurrent(each.row, x.row) for x in incidents)
        ]
        changes = [*map(self._explain_change, changes[:1]), *changes[1:]]
        labels = {each.row["segment"] for each in incidents}
        segments = [each for each in found["segment"] if each.row["segment"] not in labels]
        segments += found["majority"]
        segments = [each for each in segments if self._is_material(each.row)] or segments[:1]
        has_bias_change = any(each.row["metric"] == "bias" for each in incidents + changes)
        distinct = self._drop_duplicates(segments + found["regression"])
        by_kind = [
            [each for each in distinct if each.kind != "regression"],
            found["overfit"],
            (incidents + changes)[:_MAX_CHANGE_COUNT],
            [each for each in distinct if each.kind == "regression"][:1],
            found["coverage"][:1],
            [each for each in found["bias"] if not has_bias_change and _is_large_bias(each.row)],
        ]
        # Each kind gets its first finding before any gets its second.
        interleaved = [each for turn in zip_longest(*by_kind) for each in turn if each]
        selected = sorted(interleaved[:_MAX_FINDING_COUNT], key=self._compute_impact, reverse=True)
        is_biased = bool(found["bias"]) if "bias" in families else None
        return ModelFindings(selected, is_biased, next(improvements, None))

    def _list_families(self, model: str) -> dict[str, pl.DataFrame]:
        """Return each family of tests as a table with `q_value`."""
        by_name, is_own = self.by_name, pl.col("predicted") == model
        families = {k: by_name[n].filter(is_own) for k, n in _TABLE_NAMES.items() if n in by_name}
        if "overfit" in families:
            families["overfit"] = families["overfit"].filter(verdict="worse")
        if "trends" in by_name:
            changes, is_selected = self._rank_changes(model), pl.col("metric") == self.metric.name
            families["change"] = changes.filter(is_selected)
            if self.metric.name != "bias" and "bias" in self.inputs.metrics:
                families["bias change"] = changes.filter(~is_selected)
        overall = self.inputs.overall.filter(is_own)
        if "bias_p" in overall.columns and overall["bias_p"].count():
            families["bias"] = overall.with_columns(q_value="bias_p")
        is_controlled = self.inputs.choice.is_controlled(self.metric)
        if "segments" in by_name and self.metric.target is None and not is_controlled:
            segments = by_name["segments"].filter(is_own)
            if segments.select(_IS_MAJORITY.any()).item():
                families["majority"] = self._test_majorities(segments, model)
        if "coverage" in by_name and model in by_name["coverage"]["predicted"]:
            coverage = testing.add_q_values(by_name["coverage"].filter(is_own, kind="interval"))
            gap = (pl.col("observed") - pl.col("level")).abs()
            families["coverage"] = coverage.sort(gap, descending=True)
        return families

    def _rank_changes(self, model: str) -> pl.DataFrame:
        """Return the changes of `model`, one for each start, and whether each `is_worse`."""
        value, reference, metric = pl.col("value"), pl.col("reference_value"), self.metric
        is_selected = pl.col("metric") == metric.name
        is_higher = pl.when(is_selected).then(metric.to_loss(value) > metric.to_loss(reference))
        is_worse = is_higher.otherwise(value.abs() > reference.abs()).fill_null(True)
        changes = self.by_name["trends"].filter(pl.col("predicted") == model)
        changes = changes.with_columns(is_worse=is_worse, is_lasting=IS_LASTING)
        excess = (value - reference).abs() * pl.col("n")
        ranked = changes.sort(is_selected, "is_worse", excess, descending=True)
        return ranked.unique("start", keep="first", maintain_order=True)

    def _explain_change(self, finding: Finding) -> Finding:
        """Return a lasting change with the `mix_column` whose shifted shares are most of it."""
        row, columns, name = finding.row, self.inputs.segment_columns, finding.row["predicted"]
        context = columns.context.with_models({name: columns.context.roles.models[name]})
        is_lasting = finding.kind == "change" and row["is_lasting"]
        # As for incidents, the passes are spent only on rows in memory.
        is_tested = is_lasting and columns.profiles and "incidents" in self.by_name
        if not (is_tested and is_decomposable(context.with_pooled_rows(), self.metric)):
            return finding
        (profile,) = context.with_origin_time().get_time_profiles()
        start = pl.lit(row["start"], profile.dtype)
        if row["kind"] == "trend":
            start = pl.lit(row["start"] + (row["end"] - row["start"]) // 2, profile.dtype)
        is_late = profile.time >= start
        min_rows = self.inputs.options.min_rows
        change = BinnedChange(context, is_late, False, columns.profiles, self.metric, min_rows)
        effects = change.compute_effects(self.metric, CONFIDENCE_LEVEL).head(1)
        total = pl.col("overall_value") - pl.col("overall_reference_value")
        effects = effects.filter(pl.col("overall_mix_effect") / total >= MIN_MAIN_SHARE)
        return Finding("change", {**row, "mix_column": effects["column"].first()})

    def _test_majorities(self, segments: pl.DataFrame, model: str) -> pl.DataFrame:
        """Return the `segments` that hold most rows, and are worse than their column's others."""
        metric, context = self.metric, self.inputs.detailed_models
        loss, *bounds = (metric.to_loss(pl.col(n)) for n in ("value", "value_lo", "value_hi"))
        is_other = ~pl.col("is_majority")
        others = pl.when(is_other).then(pl.max_horizontal(bounds)).max().over("column")
        nearest = pl.col("value").sort_by(pl.when(is_other).then(loss)).last().over("column")
        table = segments.with_columns(is_majority=_IS_MAJORITY).with_columns(
            reference_value=nearest
        )
        table = table.filter(
            "is_majority", pl.min_horizontal(bounds) > others, pl.col("where").is_not_null()
        )
        context = context.with_models({model: context.roles.models[model]})
        p_values = context.map_tasks(
            lambda where: compute_contrast_p_value(context, pl.sql_expr(where), metric),
            table["where"],
        )
        q_values = testing.compute_q_values(np.array(p_values), segments["column"].n_unique())
        return table.with_columns(q_value=q_values)

    def _compute_excess(self, row: Row) -> float:
        value, reference = (self.metric.to_loss(row[n]) for n in ("value", "reference_value"))
        return float(value - reference)

    def _is_material(self, row: Row) -> bool:
        """Return whether a segment is worse by enough. One with nearly half the rows needs more."""
        distance = self.metric.to_distance(row["reference_value"])
        distance = self.metric.to_loss(row["reference_value"]) if distance is None else distance
        is_broad = row["n"] > _MAX_SPECIFIC_SHARE * self.inputs.rows.counts.used
        min_excess = _MIN_BROAD_RELATIVE_EXCESS if is_broad else _MIN_RELATIVE_EXCESS
        return bool(self._compute_excess(row) >= min_excess * distance)

    def _drop_duplicates(self, findings: Sequence[Finding]) -> list[Finding]:
        """Drop each segment that overlaps an earlier one, unless it is twice as bad."""

        def is_duplicate(finding: Finding, earlier: Row) -> bool:
            row = finding.row
            shared_count = self.overlaps.get(frozenset((row["where"], earlier["where"])), 0)
            is_far_worse = self._compute_excess(row) >= 2 * self._compute_excess(earlier)
            return shared_count > _MAX_SHARED_SHARE * min(row["n"], earlier["n"]) and (
                finding.kind == "regression" or not is_far_worse
            )

        distinct: list[Finding] = []
        for finding in findings:
            if not any(is_duplicate(finding, earlier.row) for earlier in distinct):
                distinct.append(finding)
        return distinct

    def _compute_impact(self, finding: Finding) -> float:
        """Return about how much `finding` adds to the overall value of the metric."""
        row = finding.row
        match finding.kind:
            case "segment" | "regression":
                return float(row["impact"])
            case "incident" | "change" if row["end"] is None or row.get("mix_column"):
                return np.inf
            case "incident" if row["metric"] == self.metric.name:
                return self._compute_excess(row) * int(row["n"]) / self.inputs.rows.counts.used
            case "coverage":
                is_large = abs(row["observed"] - row["level"]) >= _MIN_LEADING_COVERAGE_GAP
                return np.inf if is_large else 0.0
            case "majority" | "overfit" | "change" if row["value"] is not None:
                return abs(self._compute_excess(row)) * int(row["n"]) / self.inputs.rows.counts.used
        return 0.0

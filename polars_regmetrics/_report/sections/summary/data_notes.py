"""What the reader must know about the rows: which were used, and what could mislead."""

from collections.abc import Iterator

from polars_regmetrics._analysis.base.row_selection import REFERENCE_REASON
from polars_regmetrics._report.blocks import Paragraph, SentenceList
from polars_regmetrics._report.data_checks import find_dominant_errors
from polars_regmetrics._report.results import ReportResults
from polars_regmetrics._report.view import (
    View,
    capitalize_text,
    format_count,
    join_names,
    quote_name,
)

_MAX_WARNINGS_PER_KIND = 3


def render_data_notes(view: View) -> SentenceList:
    """Return the rows used, and the dependence assumed."""
    results = view.results
    sentences = [_describe_rows(results), _describe_dependence(results)]
    if results.backtest.series:
        sentences.append(f"{capitalize_text(results.backtest.describe_average())}.")
    if results.backtest.origin is not None:
        sentences.append(f"Changes over time are dated by {quote_name(results.backtest.origin)}.")
    if results.omitted_titles:
        sentences.append(
            "This page is built from saved sums, so it omits the sections that need rows: "
            f"{', '.join(results.omitted_titles)}."
        )
    sentences += results.omissions
    if len(results.models) < len(results.scored_models):
        sentences.append(
            f"All {len(results.scored_models):,} models are ranked. "
            f"The {len(results.models)} leading ones are shown in detail."
        )
    return SentenceList("The data", tuple((text, None) for text in sentences), "data-notes")


def _describe_rows(results: ReportResults) -> str:
    counts, weights = results.row_counts, ", with their weights" if results.is_weighted else ""
    if not counts.excluded:
        return f"All {format_count(counts.total)} were used{weights}."
    reference = f"are {quote_name(results.options.reference)} rows, kept for comparison"
    reasons = "; ".join(
        f"{count:,} {reference if reason == REFERENCE_REASON else reason}"
        for reason, count in counts.excluded.items()
    )
    return f"{counts.used:,} of {counts.total:,} rows were used{weights}. Left out: {reasons}."


def _describe_dependence(results: ReportResults) -> str:
    dependence, kinds = results.dependence, []
    if dependence.times:
        names = dict.fromkeys(filter(None, [dependence.times[0], results.backtest.origin]))
        kinds.append(f"are close in {join_names(list(names), 'or')}")
    if keys := dependence.cluster_keys:
        kinds.append(f"have the same {' or '.join(map(join_names, keys))}")
    if not kinds:
        return "The allowance for chance assumes that each row's error is unrelated to the others'."
    return (
        f"Rows that {' or '.join(kinds)} may go wrong together, so the allowance for chance "
        "does not count them as separate evidence."
    )


def render_warnings(view: View) -> list[Paragraph]:
    """Return warnings about pooled models, skipped rows and rows that decide a score alone."""
    results = view.results
    warnings = [results.unit_count_warning] if results.unit_count_warning else []
    warnings += results.backtest.describe_unscaled()
    warnings += (
        f"The column {quote_name(column)} names {count} models, and every figure here pools their "
        "rows. The explorer lists each on its own rows, which may differ. To rank them, pass a "
        "long table, with that column as model=."
        for column, count in results.pooled_models
    )
    for texts in (list(_describe_skipped_rows(results)), list(_describe_dominant_errors(view))):
        warnings += texts[:_MAX_WARNINGS_PER_KIND]
        if omitted := texts[_MAX_WARNINGS_PER_KIND:]:
            warnings[-1] += f" The like holds for {format_count(len(omitted), 'more model')}."
    return [Paragraph(text, "warning") for text in warnings]


def _describe_skipped_rows(results: ReportResults) -> Iterator[str]:
    excluded_by_model = {excluded.model: excluded for excluded in results.excluded_groups}
    skipped = sorted(results.row_counts.skipped_by_model.items(), key=lambda item: -sum(item[1]))
    for name, (null_count, non_finite_count) in skipped:
        gaps = [f"no prediction for {format_count(null_count)}"] if null_count else []
        if non_finite_count:
            gaps.append(f"a NaN or infinite prediction for {format_count(non_finite_count)}")
        if name not in results.scored_models:
            effect = "It is not scored."
        elif len(results.scored_models) > 1:
            effect = "All models are scored without them, and none can win by skipping rows."
        else:
            effect = "They are left out."
        if excluded := excluded_by_model.get(name):
            labels = join_names(excluded.labels, "or")
            effect += (
                f" So this page says nothing about the rows where {excluded.column} is {labels}."
            )
        if gaps:
            yield f"{quote_name(name)} has {' and '.join(gaps)}. {effect}"


def _describe_dominant_errors(view: View) -> Iterator[str]:
    if view.results.is_weighted or "diagnosis" not in view.tables:
        return
    for row in find_dominant_errors(view.tables["diagnosis"]).to_dicts():
        yield (
            f"One row, missed by {view.format_value(row['max_ae'], 'target')}, carries "
            f"{row['share']:.0%} of the squared error of {quote_name(row['predicted'])}. "
            "Check that it is not a fault in the data."
        )

"""The findings as sentences."""

import math

from polars_regmetrics._charts.formatting import format_time, get_metric_title
from polars_regmetrics._report.blocks import Bar, Link, Paragraph, SentenceList
from polars_regmetrics._report.finding_selection import Finding
from polars_regmetrics._report.sections.change import describe_mix
from polars_regmetrics._report.view import Row, View, capitalize_text, format_count, quote_name

_SEARCHED_KINDS = frozendict(worst_segments="segment", trends="change over time")


def render_findings(view: View) -> SentenceList:
    """Return the findings about the selected model, each with a link to its evidence."""
    findings, choice = view.selected.findings[view.model].findings, view.results.choice
    kinds = [kind for name, kind in _SEARCHED_KINDS.items() if name in view.tables]
    note = "" if findings else f"No {' or '.join(kinds)} was shown to stand out from chance."
    if not (findings or kinds):
        note = "The data has no segment column or time in which to look."
    if not findings and (row := view.get_row("worst_segments")):
        value, reference = (view.format_value(row[name]) for name in ("value", "reference_value"))
        note = (
            f"The strongest sign is where {row['segment']} ({format_count(row['n'])}): "
            f"{view.title} is {value}, against {reference} {view.elsewhere}. It passes the "
            "search for segments, but with this page's other checks counted too, it could be "
            "chance."
        )
    elif not findings and (worst := view.sort_segments()).height > 1:
        row = worst.row(0, named=True)
        value = view.format_value(row["value"])
        note += f" Its worst {view.title} is {value}, where {row['description']}."
    if view.is_controlled:
        note += (
            " Errors grow with the size of the prediction, so a segment counts only if it is worse "
            "than its size explains."
        )
    elif choice.has_wide_scale and choice.relative and view.metric.definition.unit == "target":
        note += (
            f" The actuals differ widely in size, so a large {view.title} may only mean large "
            f"actuals. Select {get_metric_title(choice.relative.name)} to compare in proportion."
        )
    improvement = view.selected.findings[view.model].improvement
    if improvement and improvement["start"] != view.selected.decision.start:
        note += f" Good news: {describe_change(view, improvement).replace('The', 'the', 1)}"
    described = (_describe_finding(view, finding) for finding in findings)
    sentences = tuple((capitalize_text(text), link) for text, link in described)
    bars = tuple(_build_bars(view, finding) for finding in findings)
    return SentenceList(f"Where it fails: {view.model}", sentences, "findings", note.strip(), bars)


def _build_bars(view: View, finding: Finding) -> tuple[Bar, ...]:
    """Return the finding's figure beside the one that it is compared with."""
    row, options = finding.row, view.results.options
    values = [row.get("value"), row.get("reference_value")]
    unit = view.get_unit(row.get("metric", view.metric.name))
    match finding.kind:
        case "coverage":
            labels, values, unit = (
                ["Holds", "Should hold"],
                [row["observed"], row["level"]],
                "fraction",
            )
        case "incident" | "change" | "bias change":
            is_lasting = row["end"] is None or row.get("is_lasting")
            labels = [
                "Since" if is_lasting else "Then",
                "Around" if row.get("kind") == "spike" else "Before",
            ]
        case "bias":
            labels, values, unit = ["Bias", "MAE"], [row["bias"], row["mae"]], "target"
        case "overfit":
            labels = [str(row["split"]), str(options.reference)]
        case "regression":
            labels = [view.model, str(options.baseline)]
        case _:
            labels = ["There", "Elsewhere"]
    sizes = [abs(value) for value in values if value is not None and math.isfinite(value)]
    if len(sizes) < len(values) or not max(sizes):
        return ()
    return tuple(
        Bar(label, view.format_value(value, unit), size / max(sizes))
        for label, value, size in zip(labels, values, sizes, strict=True)
    )


def describe_change(view: View, row: Row) -> str:
    """Return one row of `detect_changes` as a sentence."""
    unit = view.results.headline_metrics[row["metric"]].definition.unit
    value, reference = (view.format_value(row[name], unit) for name in ("value", "reference_value"))
    start, end = format_time(row["start"]), format_time(row["end"])
    subject = f"The {get_metric_title(row['metric'])} of {quote_name(row['predicted'])}"
    period = f"at {start}" if start == end else f"from {start} to {end}"
    if row["value"] is None:
        return (
            f"{subject} departs from its usual {reference} {period}, on {format_count(row['n'])}."
        )
    is_higher = row["value"] > row["reference_value"]
    column = row.get("mix_column")
    cause = f", mostly because the mix of {column} changed" if column else ""
    match row["kind"]:
        case "step" | "mix":
            direction = "up" if is_higher else "down"
            cause = cause or ", as the mix of rows changed" * (row["kind"] == "mix")
            if row["is_lasting"]:
                level = f"has been {value} since {start}"
                return f"{subject} {level}, {direction} from {reference}{cause}."
            return f"{subject} steps {direction} from {reference} to {value} {period}{cause}."
        case "spike":
            return f"{subject} spikes to {value} {period}, against {reference} around that time."
    direction = "rises" if is_higher else "falls"
    levels = f"from {reference} to {value} between {start} and {end}"
    return f"{subject} {direction} over time, {levels}{cause}."


def describe_incident(view: View, row: Row) -> str:
    """Return one row of `find_incidents` as a sentence."""
    unit, title = view.get_unit(row["metric"]), get_metric_title(row["metric"])
    value, reference = (view.format_value(row[name], unit) for name in ("value", "reference_value"))
    rows = f"Where {row['segment']}" if row["columns"] else "Across all rows"
    start = format_time(row["start"])
    if row["end"] is None:
        state = f"has been {value} since {start}"
    elif row["end"] == row["start"]:
        state = f"was {value} at {start}"
    else:
        state = f"was {value} from {start} to {format_time(row['end'])}"
    return f"{rows}, {title} {state} ({format_count(row['n'])}), against {reference} before."


def describe_outages(view: View, model: str | None = None) -> list[Paragraph]:
    """Return a warning for the first incident of missing predictions of `model`, or of each."""
    if (table := view.tables.get("unpredicted_incidents")) is None:
        return []
    warnings = []
    for row in table.unique("predicted", keep="first", maintain_order=True).to_dicts():
        start, rows = format_time(row["start"]), format_count(int(row["value"]))
        dates = (
            f"since {start}" if row["end"] is None else f"from {start} to {format_time(row['end'])}"
        )
        segment = f" where {row['segment']}" if row["columns"] else ""
        text = f"{quote_name(row['predicted'])} lacks predictions{segment} {dates}: {rows}."
        warnings += [Paragraph(text, "warning")] * (model in (None, row["predicted"]))
    return warnings


def _describe_best_model(view: View, where: str) -> str:
    """Return a sentence on the model with the best value in the segment, if it is another."""
    table = view.tables["explorer"]
    table = table.filter(table["where"] == where)
    losses = view.metric.to_loss(table["value"])
    if (index := losses.arg_min()) is None or view.metric.target is not None:
        return ""
    own = losses.filter(table["predicted"] == view.model).item()
    # No test stands behind this, so only a gap that no reader should miss is named.
    if not 0 < losses[index] < own / 2:
        return ""
    name, value = table["predicted", "value"].row(index)
    return f" {quote_name(name)} has {view.format_value(value)} there."


def _describe_finding(view: View, finding: Finding) -> tuple[str, Link]:
    row, options, title = finding.row, view.results.options, view.title
    value, reference = (view.format_value(row.get(name)) for name in ("value", "reference_value"))
    match finding.kind:
        case "incident":
            return describe_incident(view, row), Link("See the incident", "incidents")
        case "change" | "bias change":
            return describe_change(view, row), Link("See it over time", "over-time")
        case "bias":
            size = view.format_value(abs(row["bias"]), "target")
            direction = "low" if row["bias"] > 0 else "high"
            return (
                f"Its predictions are {size} too {direction} on average.",
                Link("See the models", "models"),
            )
        case "overfit" if mix := describe_mix(view, row["split"]):
            return (
                f"{title} is {value} on {quote_name(row['split'])} but {reference} on "
                f"{quote_name(options.reference)}, {mix}.",
                Link("See what changed", "change"),
            )
        case "overfit":
            return (
                f"{title} is {value} on {quote_name(row['split'])} but {reference} on "
                f"{quote_name(options.reference)}: {options.change_cause}.",
                Link("See the splits", "splits"),
            )
        case "coverage":
            cause = "narrow" if row["observed"] < row["level"] else "wide"
            return (
                f"Its {100 * row['level']:g}% range holds {row['observed']:.1%} of the actuals, "
                f"so it is too {cause}.",
                Link("See the coverage", "coverage"),
            )
        case "majority":
            text = (
                f"Where {row['column']} is {row['segment']}, which is most rows, {title} is "
                f"{value}, against {reference} or better in its other segments."
            )
        case "regression":
            text = (
                f"Where {row['segment']} ({format_count(row['n'])}), it is worse than "
                f"{quote_name(options.baseline)}: {title} is {value}, against {reference}."
            )
        case _:
            text = (
                f"Where {row['segment']} ({format_count(row['n'])}), {title} is {value}, "
                f"against {reference} {view.elsewhere}.{_describe_best_model(view, row['where'])}"
            )
    return text, Link("Open the segment", segment=view.segment_indices[row["where"]])

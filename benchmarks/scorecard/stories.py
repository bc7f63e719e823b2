"""Reports on random data with one planted story, and whether the first screen tells only that."""

import html
import re
from functools import partial

import numpy as np
import polars as pl

import polars_regmetrics as prm

DAY_COUNT, DAILY_ROW_COUNT = 120, 60
REGIONS = ["east", "north", "south", "west"]


def build_report(story, rng):
    """Return the report on "old" and "new", with the planted region and the planted date."""
    days = np.arange(DAY_COUNT).repeat(DAILY_ROW_COUNT)
    region, start = rng.choice(REGIONS), int(rng.integers(80, 106))
    regions, is_late = rng.choice(REGIONS, len(days)), days >= start
    if story == "a mix shift":
        regions[is_late & (rng.random(len(days)) < 0.5)] = region
    is_inside = regions == region
    signal, noise = rng.normal(100, 30, len(days)), rng.normal(0, 4, len(days))
    errors = (noise + rng.normal(0, 3, (2, len(days)))) * rng.lognormal(0, 0.1, DAY_COUNT)[days]
    match story:
        case "a better model":
            errors[1] *= 0.85
        case "a bad segment" | "a mix shift":
            errors *= 1 + is_inside
        case "a regional incident":
            errors *= 1 + 2 * (is_inside & is_late)
        case "a leader that broke":
            errors[1] *= np.where(days >= (start := start + 5), 2, 0.6)
        case "a global bias":
            errors += 4
        case "all worse than naive":
            errors *= 8
    frame = pl.DataFrame({"t": days, "region": regions, "plan": rng.choice(list("abc"), len(days))})
    frame = frame.with_columns(y=signal + noise).with_columns(
        t=pl.date(2025, 1, 1) + pl.duration(days="t"),
        old=pl.col("y") - errors[0],
        new=pl.col("y") - errors[1],
    )
    audit = prm.audit(frame, actual="y", predicted=["old", "new"])
    return audit.report(baseline="old"), region, frame["t"][start * DAILY_ROW_COUNT]


def read_first_screen(report):
    """Return the decision and the findings of the view that the page opens with."""
    page = report.to_html()
    visible = r'(?: data-views="[\d ]+")?>'
    headline = re.search(rf'<h2 class="headline"{visible}(.*?)</h2>', page)[1]
    findings = re.search(rf'(?s)<div class="findings"{visible}(.*?)</div>', page)[1]
    return html.unescape(headline), list(
        map(html.unescape, re.findall("<li><span>(.*?)<", findings))
    )


def measure_story(story, seed):
    report, region, start = build_report(story, np.random.default_rng(seed))
    headline, findings = read_first_screen(report)
    first = findings[0] if findings else ""
    dates = re.findall(r"since (\d{4}-\d\d-\d\d)", headline + first)
    is_dated = bool(dates) and abs(np.datetime64(dates[0]) - np.datetime64(start)).astype(int) <= 2
    expected_headline = {"a better model": "Use “new”", "all worse than naive": "No model"}
    is_found = {
        "a bad segment": first.startswith(f"Where region = {region} ("),
        "a mix shift": "the mix of region changed" in first,
        "a regional incident": first.startswith(f"Where region = {region}, MAE") and is_dated,
        "a leader that broke": is_dated and not findings,
        "a global bias": "too low" in first,
    }.get(story, not findings)
    # A mix shifts the errors only where a segment is worse, which is a finding of its own.
    max_count = 1 + (story == "a mix shift")
    is_told = is_found and headline.startswith(expected_headline.get(story, "Keep “old”"))
    return {
        "decision and first finding": is_told,
        "and no further finding": is_told and len(findings) <= max_count,
    } | ({"and dated as a step": is_told and is_dated} if story == "a mix shift" else {})


SCENARIOS = {
    f"report: {story}": (partial(measure_story, story), 1 / 10)
    for story in (
        "nothing",
        "a better model",
        "a bad segment",
        "a regional incident",
        "a leader that broke",
        "a mix shift",
        "a global bias",
        "all worse than naive",
    )
}

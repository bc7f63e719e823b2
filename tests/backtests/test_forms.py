"""A random backtest gives the same figures in every form, and those of plain loops."""

import datetime as dt
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import polars as pl
import pytest

import polars_regmetrics as prm
from tests.helpers import match_approx

STEP_COUNT, HORIZON = 44, 4
LEVEL_SETS = [(0.1, 0.25, 0.5, 0.75, 0.9), (0.1, 0.5, 0.9), (0.25, 0.5, 0.75)]
METRICS = ["mae", "mase", "rmsse", "percent_bias", "wis", "scaled_pinball"]
COUNTS = ["n", "n_missing", "n_unpredicted"]


def list_times(start, every):
    offsets = pl.format(every, pl.int_range(STEP_COUNT))
    return pl.select(pl.lit(start).dt.offset_by(offsets)).to_series()


def convert_to_utc(times, zone):
    return times.dt.replace_time_zone(zone).dt.convert_time_zone("UTC")


def format_codes(times, pattern):
    return times.dt.to_string(pattern).cast(pl.Int64)


_MONTHS, _QUARTERS = (list_times(dt.date(2021, 3, 1), every) for every in ("{}mo", "{}q"))
_WORKDAYS = pl.Series(np.busday_offset("2023-11-13", np.arange(STEP_COUNT)))
_OPENING_HOURS = pl.Series(
    dt.datetime.combine(np.busday_offset("2024-02-28", day).item(), dt.time(hour, 30))
    for day in range(11)
    for hour in range(9, 13)
)
# The times of the backtest and, where they differ, those of the history.
CALENDARS = {
    "integers": [pl.Series(range(5, 5 + 3 * STEP_COUNT, 3))],
    "whole floats": [pl.Series(range(STEP_COUNT), dtype=pl.Float64)],
    "days": [list_times(dt.date(2024, 2, 1), "{}d")],
    "business days": [_WORKDAYS],
    "month starts against ends": [_MONTHS, _MONTHS.dt.month_end()],
    "month ends against starts": [_MONTHS.dt.month_end(), _MONTHS],
    "quarter starts against ends": [_QUARTERS, _QUARTERS.dt.offset_by("2mo").dt.month_end()],
    "quarter ends against starts": [_QUARTERS.dt.offset_by("2mo").dt.month_end(), _QUARTERS],
    "month codes": [format_codes(_MONTHS, "%Y%m")],
    "quarter codes": [format_codes(_QUARTERS, "%Y%q")],
    "week codes": [format_codes(list_times(dt.date(2020, 5, 18), "{}w"), "%G%V")],
    "business day codes": [format_codes(_WORKDAYS, "%Y%m%d")],
    "half months": [pl.concat([_MONTHS, _MONTHS.dt.offset_by("14d")]).sort()[:STEP_COUNT]],
    "4-4-5 weeks": [
        pl.Series(7 * np.resize([4, 4, 5], STEP_COUNT).cumsum() + 18_000).cast(pl.Date)
    ],
    "London months in UTC": [convert_to_utc(_MONTHS.cast(pl.Datetime), "Europe/London")],
    "London days in UTC": [
        convert_to_utc(list_times(dt.datetime(2024, 2, 28), "{}d"), "Europe/London")
    ],
    "opening hours in UTC": [convert_to_utc(_OPENING_HOURS, "America/New_York")],
}


class Forecast(NamedTuple):
    series: str
    cutoff: int
    step: int
    actual: float | None
    quantiles: dict[str, dict[float, float]]
    """By model. One that skipped the forecast is absent."""


def draw_backtest(seed, *, has_cutoffs):
    """Return the history, by series and step, and the forecasts."""
    rng, history, forecasts = np.random.default_rng(seed), {}, []
    for index in range(5):
        name, size = f"s{index}", rng.uniform(1, 50)
        # One series is complete, so that every step occurs.
        steps = [
            t
            for t in range(rng.integers(12) * index // 4, STEP_COUNT)
            if rng.random() > 0.02 * index
        ]
        history[name] = actuals = {t: size * rng.gamma(9) for t in steps}
        levels = {"a": LEVEL_SETS[index % 2], "b": LEVEL_SETS[0 if index else 2 * (seed % 2)]}
        for cutoff in (27, 29, 34) if has_cutoffs else (int(rng.integers(28, 33)),):
            for step in (t for t in range(cutoff + 1, cutoff + HORIZON + 1) if t in actuals):
                centers = {model: size * rng.normal(9, 2) for model in "ab" if rng.random() > 0.1}
                quantiles = {
                    model: {q: center + 8 * size * (q - 0.5) for q in levels[model]}
                    for model, center in centers.items()
                }
                is_pending = index == 3 and step % 5 == 0
                if quantiles:
                    forecasts.append(
                        Forecast(
                            name, cutoff, step, None if is_pending else actuals[step], quantiles
                        )
                    )
    return history, forecasts


def compute_wis(actual, quantiles):
    return 2 * np.mean(
        [max(q * (actual - x), (q - 1) * (actual - x)) for q, x in quantiles.items()]
    )


def compute_reference(history, forecasts, model, season, stops):
    """Return `COUNTS` and `METRICS`. `stops` has the last step that scales each window."""
    known = [f for f in forecasts if f.actual is not None]
    scored, windows, scores = [f for f in known if model in f.quantiles], defaultdict(list), []
    for forecast in scored:
        windows[forecast.series, forecast.cutoff].append(forecast)
    for (name, cutoff), rows in windows.items():
        past = {t: y for t, y in history[name].items() if t <= stops[name, cutoff]}
        naive = np.array([y - past[t - season] for t, y in past.items() if t - season in past])
        errors = np.array([f.actual - f.quantiles[model][0.5] for f in rows])
        wis = np.mean([compute_wis(f.actual, f.quantiles[model]) for f in rows])
        scale, mae = np.abs(naive).mean(), np.abs(errors).mean()
        scores.append(
            [mae, mae / scale, np.mean(errors**2) / np.mean(naive**2), wis, wis / 2 / scale]
        )
    mae, mase, msse, wis, scaled = np.transpose(scores)
    is_single = len(windows) == len(scored)
    rmsse = np.sqrt(msse.mean()) if is_single else np.sqrt(msse).mean()
    bias = 1 - sum(f.quantiles[model][0.5] for f in scored) / sum(f.actual for f in scored)
    counts = [len(scored), len(forecasts) - len(known), len(known) - len(scored)]
    return [*counts, mae.mean(), mase.mean(), rmsse, bias, wis.mean(), scaled.mean()]


def compute_reference_difference(forecasts):
    """Return the number of shared forecasts, and a's WIS minus b's on their shared levels."""
    windows = defaultdict(list)
    for f in (f for f in forecasts if f.actual is not None and len(f.quantiles) == 2):
        shared = f.quantiles["a"].keys() & f.quantiles["b"].keys()
        a, b = (compute_wis(f.actual, {q: f.quantiles[m][q] for q in shared}) for m in "ab")
        windows[f.series, f.cutoff].append(a - b)
    return [sum(map(len, windows.values())), np.mean([np.mean(x) for x in windows.values()])]


def build_audits(forecasts, times, roles, directory):
    """Yield the name and the audit of each form."""
    keys = pl.DataFrame(
        {
            "id": [f.series for f in forecasts],
            "ds": times.gather([f.step for f in forecasts]),
            "cutoff": times.gather([f.cutoff for f in forecasts]),
            "y": pl.Series([f.actual for f in forecasts], dtype=pl.Float64),
        }
    ).drop([] if "cutoff" in roles else "cutoff")
    columns = {
        (model, q): pl.Series([f.quantiles.get(model, {}).get(q) for f in forecasts], dtype=float)
        for model in "ab"
        for q in LEVEL_SETS[0]
    }
    wide = keys.with_columns(x.alias(f"{model}_ql{q}") for (model, q), x in columns.items())
    long = pl.concat(
        keys.with_columns(model=pl.lit(model), level=q, value=x).drop_nulls("value")
        for (model, q), x in columns.items()
    ).sample(fraction=1, shuffle=True, seed=0)
    long = long.with_columns(runtime=pl.int_range(pl.len()) / 7, family=pl.col("model") + "!")
    wide_roles = roles | {"predicted": ["a", "b"]}
    long_roles = roles | {"predicted": "value", "model": "model", "quantile_level": "level"}
    join = {"actuals": keys["id", "ds", "y"].drop_nulls().unique(), "keys": ["id", "ds"]}
    yield "wide", prm.audit(wide, **wide_roles)
    yield "long", prm.audit(long, **long_roles)
    yield "two tables", prm.audit(wide.drop("y"), **wide_roles, **join)
    yield "two tables, long", prm.audit(long.drop("y"), **long_roles, **join)
    # Three states, whose times interleave.
    parts = long.with_columns(part=pl.col("ds").rank("dense") % 3).partition_by("part")
    for index, rows in enumerate(part.drop("part") for part in parts):
        prm.audit(rows, **long_roles).save_state(directory / f"{index}.parquet", metrics=METRICS)
    yield "states", prm.load_state(directory)


@pytest.mark.parametrize(("seed", "calendar"), list(enumerate(CALENDARS)))
def test_every_form_matches_reference(seed, calendar, tmp_path):
    times, history_times = CALENDARS[calendar][0], CALENDARS[calendar][-1]
    has_cutoffs, season = seed % 4 != 1, 1 + seed % 3
    history, forecasts = draw_backtest(seed, has_cutoffs=has_cutoffs)
    past = pl.concat(
        pl.DataFrame({"id": name, "ds": history_times.gather(list(ys)), "y": list(ys.values())})
        for name, ys in history.items()
    )
    roles = {"actual": "y", "series": "id", "time": "ds", "history": past, "season": season}
    roles |= {"cutoff": "cutoff"} if has_cutoffs else {}
    stops = {(f.series, f.cutoff): f.cutoff if has_cutoffs else f.step - 1 for f in forecasts[::-1]}

    def compute_expected(rows):
        return [match_approx(compute_reference(history, rows, m, season, stops)) for m in "ab"]

    for form, audit in build_audits(forecasts, times, roles, tmp_path):
        table = audit.evaluate(metrics=METRICS).sort("predicted")
        assert list(map(list, table[COUNTS + METRICS].rows())) == compute_expected(forecasts), form
        difference = audit.compare("b", metric="wis")["n", "diff"].row(0)
        assert list(difference) == match_approx(compute_reference_difference(forecasts)), form
        if has_cutoffs:
            table = audit.evaluate("horizon", metrics=METRICS).sort("horizon", "predicted")
            assert table["horizon"].unique().to_list() == [1, 2, 3, 4], form
            last = [f for f in forecasts if f.step - f.cutoff == HORIZON]
            assert list(map(list, table[COUNTS + METRICS].rows()[-2:])) == compute_expected(last), (
                form
            )


@pytest.mark.parametrize("calendar", CALENDARS)
def test_horizons_need_no_history_in_rows_or_states(calendar, tmp_path):
    times, pairs = CALENDARS[calendar][0], [(c, c + h) for c in (20, 25, 31) for h in range(1, 9)]
    cutoffs, steps = map(list, zip(*pairs, strict=True))
    rows = pl.DataFrame(
        {"cutoff": times[cutoffs], "ds": times[steps], "e": np.subtract(steps, cutoffs)}
    )
    roles = {"error": "e", "time": "ds", "cutoff": "cutoff"}
    for index, part in enumerate(rows.partition_by("ds")):
        prm.audit(part, **roles).save_state(tmp_path / f"{index}.parquet", metrics="mae")
    for audit in (prm.audit(rows, **roles), prm.load_state(tmp_path)):
        table = audit.evaluate("horizon", metrics="mae")
        assert table["horizon", "n", "mae"].rows() == [(h, 3, h) for h in range(1, 9)]

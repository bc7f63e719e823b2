"""`find_incidents` on the flights, with incidents planted in pairs of a carrier and an origin."""

import datetime as dt
from functools import partial

import numpy as np
import polars as pl

import polars_regmetrics as prm
from benchmarks.datasets import FLIGHTS_PATH, sample_ar1
from benchmarks.scorecard.placebos import list_pairs, read_flights

COLUMNS = ["carrier", "origin", "dest", "hour"]
REPLAY_DAY_COUNT = 90
_DAY = pl.col("day")


def generate_errors(rng, noise="stable"):
    """Return the flights with an `error`: ridge's own, or those shuffled and scaled by day."""
    flights = read_flights().select("date", "day", *COLUMNS, error="a")
    if noise == "real":
        return flights
    days, carriers = flights["day"].to_numpy(), flights["carrier"].rank("dense").to_numpy() - 1
    log_scales = rng.normal(0, 0.1, days.max() + 1)[days]
    if noise == "shocks":
        log_scales += (
            0.1 * sample_ar1(rng, (carriers.max() + 1, days.max() + 1), 0.6)[carriers, days]
        )
    is_kept = np.ones(len(days), bool)
    if noise == "mix":
        # Carriers differ in their errors, and those with the largest become five times as common.
        effects = rng.normal(0, 0.5, carriers.max() + 1)[carriers]
        log_scales += effects
        is_kept = (
            (days >= rng.integers(30, 110))
            | (effects <= np.median(effects))
            | (rng.random(len(days)) < 0.2)
        )
    errors = rng.permutation(flights["error"].to_numpy()) * np.exp(log_scales)
    return flights.with_columns(error=errors).filter(is_kept)


def plant_incident(frame, pair, start, length, factor):
    is_inside = pair & _DAY.is_between(start, start + length, "left")
    return frame.with_columns(pl.col("error") * (1 + (factor - 1) * is_inside))


def search_errors(frame, previous=None):
    audit = prm.audit(frame.drop("day"), error="error")
    return audit.find_incidents(COLUMNS, previous=previous)


def find_rank(frame, incidents, pair):
    """Return the index of the incident whose segment overlaps `pair` by 80%, or None."""
    for index, (segment, where) in enumerate(incidents["segment", "where"].rows()):
        is_found = pl.sql_expr(where[where.rindex("DATE '") :].partition(" AND ")[2] or "TRUE")
        if (
            segment != "all rows"
            and frame.select((is_found & pair).sum() / (is_found | pair).sum()).item() >= 0.8
        ):
            return index
    return None


def measure_placebo(noise, seed):
    return {
        "any finding": search_errors(generate_errors(np.random.default_rng(seed), noise)).height > 0
    }


def measure_planted(noise, factor, length, is_lasting, seed):
    rng = np.random.default_rng(seed)
    frame, pair = generate_errors(rng, noise), list_pairs()[seed % len(list_pairs())]
    day_count = int(rng.integers(60, 123))
    start = day_count - length - (0 if is_lasting else int(rng.integers(7, 20)))
    frame = plant_incident(frame.filter(day_count > _DAY), pair, start, length, factor)
    incidents = search_errors(frame)
    rank = find_rank(frame, incidents, pair)
    if noise == "real":
        return {"listed": rank is not None}
    first_day = frame["date"].min() + dt.timedelta(start)
    return {
        "first": rank == 0,
        "dated within 2 days": rank == 0 and abs((incidents["start"][0] - first_day).days) <= 2,
        "right status": rank == 0 and (incidents["status"][0] == "ongoing") == is_lasting,
        "further rows": incidents.height - (rank is not None),
    }


def measure_two(seed):
    rng = np.random.default_rng(seed)
    frame, pairs = (
        generate_errors(rng),
        [list_pairs()[i] for i in rng.choice(len(list_pairs()), 2, False)],
    )
    frame = plant_incident(plant_incident(frame, pairs[0], 115, 7, 2), pairs[1], 60, 21, 1.5)
    incidents = search_errors(frame)
    return {"both listed": all(find_rank(frame, incidents, pair) is not None for pair in pairs)}


def replay_days(frame, days):
    """Yield each of `days` with the result of a job that passes on the last one."""
    incidents = pl.DataFrame()
    for day in days:
        yield day, (incidents := search_errors(frame.filter(day >= _DAY), incidents))


def measure_false_alerts(seed):
    results = replay_days(generate_errors(np.random.default_rng(seed)), range(REPLAY_DAY_COUNT))
    return {"false alerts": sum((table["status"] == "new").sum() for _, table in results)}


def measure_life_cycle(seed, start=40, length=8):
    pair, end = list_pairs()[seed % len(list_pairs())], start + length - 1
    frame = plant_incident(generate_errors(np.random.default_rng(seed)), pair, start, length, 3)
    history = [
        (day, *row)
        for day, table in replay_days(frame, range(start, end + 8))
        for row in table["incident_id", "status"].rows()
    ]
    alerts = [(day, name) for day, name, status in history if status == "new"]
    statuses = {day: status for day, name, status in history if alerts and name == alerts[0][1]}
    is_timely = len(alerts) == 1 and alerts[0][0] < start + 2
    is_ongoing = is_timely and all(
        statuses[day] == "ongoing" for day in range(alerts[0][0] + 1, end + 1)
    )
    return {
        "new once within 2 days, ongoing, and resolved within 7": is_ongoing
        and statuses[end + 7] == "resolved"
    }


# Each scenario has its share of the scorecard's runs.
SCENARIOS = (
    {
        "stable errors": (partial(measure_placebo, "stable"), 1 / 2),
        "AR(1) shocks for each carrier": (partial(measure_placebo, "shocks"), 1 / 2),
        "a shifting mix": (partial(measure_placebo, "mix"), 1 / 2),
        "×2 for the last 3 days": (partial(measure_planted, "stable", 2, 3, True), 1 / 4),
        "×2 for 3 earlier days": (partial(measure_planted, "stable", 2, 3, False), 1 / 4),
        "×1.5 for the last 21 days": (partial(measure_planted, "stable", 1.5, 21, True), 1 / 4),
        "×1.5 for 21 earlier days": (partial(measure_planted, "stable", 1.5, 21, False), 1 / 4),
        "real errors, ×2 for the last 7 days": (
            partial(measure_planted, "real", 2, 7, True),
            1 / 8,
        ),
        "two incidents": (measure_two, 1 / 4),
        "90 daily looks at stable errors": (measure_false_alerts, 1 / 40),
        "daily looks, ×3 for 8 days": (measure_life_cycle, 1 / 12),
    }
    if FLIGHTS_PATH.exists()
    else {}
)

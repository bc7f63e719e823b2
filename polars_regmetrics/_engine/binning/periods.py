"""Calendar periods."""

from typing import NamedTuple


class Period(NamedTuple):
    """A period's approximate length, and the format that labels it by its start."""

    day_count: float
    label_format: str


PERIODS = frozendict(
    {
        "1s": Period(1 / 86_400, "%Y-%m-%d %H:%M:%S"),
        "1m": Period(1 / 1440, "%Y-%m-%d %H:%M"),
        "10m": Period(1 / 144, "%Y-%m-%d %H:%M"),
        "1h": Period(1 / 24, "%Y-%m-%d %H:%M"),
        "6h": Period(1 / 4, "%Y-%m-%d %H:%M"),
        "1d": Period(1, "%Y-%m-%d"),
        "1w": Period(7, "week of %Y-%m-%d"),
        "1mo": Period(30.4, "%Y-%m"),
        "1q": Period(91.3, "%Y Q%q"),
        "1y": Period(365.25, "%Y"),
        "10y": Period(3652.5, "%Ys"),
        "100y": Period(36_525, "century from %Y"),
    }
)


def choose_calendar_period(span_days: float, step_days: float, max_count: int) -> str:
    """Return the shortest period, of at least `step_days`, that cuts a span in `max_count`."""
    candidates = (
        name
        for name, period in PERIODS.items()
        if period.day_count >= 0.9 * step_days and span_days <= max_count * period.day_count
    )
    return next(candidates, "100y")


def get_label_format(every: str) -> str:
    """Return the format that labels a period of length `every` by its start."""
    if every in PERIODS:
        return PERIODS[every].label_format
    is_daily = every.endswith(("d", "w", "mo", "q", "y"))
    return f"{every} from {PERIODS['1d' if is_daily else '1s'].label_format}"

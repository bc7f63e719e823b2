"""The names under which forecasting libraries write quantiles."""

import re
from collections.abc import Collection

from polars_regmetrics._core.roles import round_level

HUB_TYPE, HUB_LEVEL = "output_type", "output_type_id"
"""The columns of a hubverse file that say what a row is."""

# Nixtla's libraries: "ets-lo-80", "NHITS-median", "NHITS_ql0.1" and "TimeGPT-q-10".
_SUFFIXED_NAME = re.compile(
    r"(?P<model>.+)(-(?P<side>lo|hi)-(?P<width>\d{1,2}(\.\d+)?)|-median"
    r"|_ql(?P<level>0\.\d+)|-q-(?P<percent>[1-9]\d?))"
)
_LEVEL_NAME = re.compile(r"0[.,]\d*[1-9]\d*")
# AutoGluon's and Chronos' point forecasts, beside columns such as "0.1".
_POINT_NAMES = ("mean", "predictions", "0.5")


def parse_quantile_name(name: str) -> tuple[str, float] | None:
    """Return the model and the level of a column such as "ets-lo-80".

    >>> [parse_quantile_name(name) for name in ("ets-lo-80", "a-median", "a_ql0.9", "ets")]
    [('ets', 0.1), ('a', 0.5), ('a', 0.9), None]
    """
    if not (match := _SUFFIXED_NAME.fullmatch(name)):
        return None
    if match["side"]:
        level = 0.5 + float(match["width"]) / (200 if match["side"] == "hi" else -200)
    else:
        level = float(match["percent"]) / 100 if match["percent"] else float(match["level"] or 0.5)
    return match["model"], round_level(level)


def list_quantile_columns(
    names: Collection[str], model: str, interval_level: float | None = None
) -> dict[float, str]:
    """Return those of `names` that are quantiles of `model`, by level."""
    parsed = {name: parse_quantile_name(name) for name in names if name.startswith(model)}
    columns = {pair[1]: name for name, pair in parsed.items() if pair and pair[0] == model}
    if model in _POINT_NAMES:
        levels = filter(_LEVEL_NAME.fullmatch, names)
        columns |= {round_level(float(name.replace(",", "."))): name for name in levels}
    if interval_level is not None:
        # Prophet does not write the level of its interval.
        bounds = {f"{model}_lower": -interval_level / 2, f"{model}_upper": interval_level / 2}
        columns |= {round_level(0.5 + bounds[name]): name for name in bounds if name in names}
    return columns

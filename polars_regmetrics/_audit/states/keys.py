"""Gives the keys of several states the values that they would have in one table of all rows."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import polars as pl

from polars_regmetrics._core.errors import InputError, format_names
from polars_regmetrics._core.schema import unify_keys
from polars_regmetrics._engine.state import hashed_keys
from polars_regmetrics._engine.state.cells import SERIES_PREFIX
from polars_regmetrics._engine.state.manifest import Manifest
from polars_regmetrics._inference.time_noise import MIN_UNIT_COUNT


class State(NamedTuple):
    """The cells in the file `name`."""

    name: str
    manifest: Manifest
    table: pl.DataFrame


def _restore_labels(state: State, name: str) -> pl.Series:
    """Return the key `name` as the file of rows spelled it."""
    pairs = pl.DataFrame(
        state.manifest.spellings.get(name, []),
        dict.fromkeys(["value", "cell"], pl.String),
        orient="row",
    )
    if not state.table[name].has_nulls():
        pairs = pairs.drop_nulls("value")
    if pairs["value"].is_duplicated().any():
        cells = pairs.filter(pl.col("value").is_duplicated())["cell"].fill_null("")
        raise InputError(
            f'"{state.name}" read {format_names(cells)} in the key "{name}" as one value, but '
            "other states show that these are labels. Save it again with that column as text."
        )
    return state.table[name].cast(pl.String).replace(pairs["value"], pairs["cell"])


def _needs_labels(states: Sequence[State], name: str) -> bool:
    """Return whether a reader of all files of rows would have kept the key `name` as text."""
    parsed = [state for state in states if name in state.manifest.spellings]
    if not parsed or len(states) == 1:
        return False
    others = [state.table[name] for state in states if name not in state.manifest.spellings]
    if any(column.dtype == pl.String and column.count() for column in others):
        return True
    if not any(state.table.schema[name].is_float() for state in parsed):
        return len({state.table.schema[name] for state in parsed}) > 1
    pairs = pl.concat(
        pl.DataFrame({"number": s.table[name].cast(pl.Float64), "label": _restore_labels(s, name)})
        for s in (state._replace(table=state.table.drop_nulls(name)) for state in parsed)
    )
    return pairs.unique()["number"].is_duplicated().any()


def _drop_guessed_zones(times: list[pl.Series]) -> list[pl.Series]:
    """Return local `times` if their files' UTC offsets, as in summer, suggested different zones."""
    zones = {getattr(time.dtype, "time_zone", None) for time in times}
    if len(zones) == 1 or None in zones:
        return times
    return [time.dt.replace_time_zone(None) for time in times]


def _unify_key(states: Sequence[State], name: str) -> list[pl.Series]:
    manifest, columns = states[0].manifest, [state.table[name] for state in states]
    is_guessed = [state.manifest.is_from_text for state in states]
    if name not in (manifest.time, manifest.cutoff) and _needs_labels(states, name):
        columns = [
            _restore_labels(state, name) if name in state.manifest.spellings else column
            for state, column in zip(states, columns, strict=True)
        ]
    elif name in (manifest.time, manifest.forecast_date) and all(is_guessed):
        columns = _drop_guessed_zones(columns)
    if not (unified := unify_keys(columns, is_guessed)):
        dtypes = {state.table.schema[name]: state.name for state in states}
        found = ", ".join(f'{dtype} in "{source}"' for dtype, source in dtypes.items())
        raise InputError(
            f'The states differ in the dtype of the key "{name}": {found}. Cast it before saving.'
        )
    return unified


def _warn_absent(names: Sequence[str]) -> None:
    if names:
        logging.getLogger("polars_regmetrics").warning(
            "Only some states have the series key %s, so intervals cannot allow for it. Save "
            "every state with it in by= or cluster=.",
            format_names(names),
        )


def _read_codes(state: State, name: str, columns: Sequence[str]) -> pl.Series:
    """Return the hashed key `name`, from its `columns` if the state has their labels, or nulls."""
    if name in state.table:
        return state.table[name].cast(pl.UInt32)
    if all(column in state.table for column in columns):
        return hashed_keys.hash_labels(state.table.select(hashed_keys.build_label(columns))[:, 0])
    return pl.repeat(None, state.table.height, dtype=pl.UInt32, eager=True)


def _is_recurring(codes: pl.Series, times: pl.Series) -> bool:
    """Return whether most codes of a time are those of other times too."""
    counts = (
        pl.DataFrame({"code": codes, "time": times}).drop_nulls().unique()["code"].unique_counts()
    )
    return bool(2 * counts.filter(counts >= MIN_UNIT_COUNT).sum() > counts.sum())


def concat_hashed_keys(states: Sequence[State], keys: pl.DataFrame) -> list[pl.Series]:
    """Return for all cells each repeated id, and each hashed key that recurs as a series does."""
    found = []
    for name, key in {n: k for s in states for n, k in s.manifest.hashed_keys.items()}.items():
        codes = pl.concat(_read_codes(state, name, key["columns"]) for state in states)
        is_series = name.startswith(SERIES_PREFIX)
        if is_series and not _is_recurring(codes, keys[str(states[0].manifest.time)]):
            continue
        if codes.has_nulls():
            _warn_absent(key["columns"])
            continue
        is_bucketed = any(s.manifest.hashed_keys.get(name, key)["is_bucketed"] for s in states)
        found.append((codes % hashed_keys.BUCKET_COUNT if is_bucketed else codes).alias(name))
    return found


def concat_keys(states: Sequence[State]) -> pl.DataFrame:
    """Return the keys that all `states` have, for each of their cells."""
    names = list(dict.fromkeys(n for s in states for n in s.manifest.detected_series))
    names = list(dict.fromkeys([*states[0].manifest.key_names, *names]))
    absent = [name for name in names if not all(name in state.table for state in states)]
    hashed = {n for s in states for key in s.manifest.hashed_keys.values() for n in key["columns"]}
    _warn_absent([name for name in absent if name not in hashed])
    return pl.DataFrame(
        [pl.concat(_unify_key(states, name), rechunk=True) for name in names if name not in absent]
    )

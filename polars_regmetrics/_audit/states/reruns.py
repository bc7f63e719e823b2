"""Finds states that have the same rows. It ignores predictions, which a rerun may correct."""

from collections.abc import Sequence

import polars as pl

from polars_regmetrics._audit.states.keys import State
from polars_regmetrics._core.errors import InputError, format_key
from polars_regmetrics._core.roles import HORIZON
from polars_regmetrics._engine.state import cells

# Even if half of all nonzero actuals had one value, so many would agree in under 1% of samples.
_MIN_REPEATED_ROWS = 10


def _build_rerun_error(first: State, second: State, extent: str) -> InputError:
    return InputError(
        f'"{first.name}" and "{second.name}" have the same cells and row counts{extent}, as after '
        "a rerun, so their rows would count twice. Remove one or, if they hold different rows, "
        "save them with a key in by= that tells them apart."
    )


def _index_files(states: Sequence[State]) -> pl.Series:
    return pl.concat(pl.repeat(i, s.table.height, eager=True) for i, s in enumerate(states))


def _read_column(states: Sequence[State], name: str) -> pl.Series:
    """Return the integers in the column `name` of all cells, and 0 where a state lacks it."""
    return pl.concat(
        s.table[name].cast(pl.Int64)
        if name in s.table
        else pl.zeros(s.table.height, pl.Int64, eager=True)
        for s in states
    )


def _read_cells(states: Sequence[State], keys: pl.DataFrame) -> pl.DataFrame:
    files, counts = _index_files(states), _read_column(states, cells.ROWS)
    status = _read_column(states, f"{cells.STATUS_PREFIX}actual")
    return pl.DataFrame(
        {
            "file": files,
            "key": keys.hash_rows() if keys.width else files * 0,
            "rows": counts,
            "nonzero": counts * (status == cells.FINITE),
            "fingerprint": _read_column(states, cells.FINGERPRINT),
        }
    )


def _summarize_cells(states: Sequence[State], keys: pl.DataFrame) -> pl.DataFrame:
    """Return, for each `file` and `key`, hashes of its `count` and of its `content`."""
    return (
        _read_cells(states, keys)
        .group_by("file", "key")
        .sum()
        .with_columns(
            count=pl.struct("key", "rows").hash(),
            content=pl.struct("key", "rows", "fingerprint").hash(),
        )
    )


def _check_partial_reruns(states: Sequence[State], table: pl.DataFrame) -> None:
    """Raise InputError if two states agree in all cells that both have, beyond chance."""
    has_evidence = [i for i, state in enumerate(states) if state.manifest.has_varying_actuals]
    table = table.filter(pl.col("file").is_in(has_evidence), pl.col("key").is_duplicated())
    repeated = table.with_columns(first=pl.min("file").over("content"))
    pairs = (
        repeated.remove(pl.col("file") == pl.col("first"))
        .group_by("first", "file")
        .agg(pl.sum("nonzero"))
    )
    pairs = pairs.filter(pl.col("nonzero") >= _MIN_REPEATED_ROWS).sort("first", "file")
    by_file = table.partition_by("file", as_dict=True) if pairs.height else {}
    for i, j, _ in pairs.iter_rows():
        shared = by_file[i,].join(by_file[j,], "key")
        has_shared_model = states[i].manifest.models.keys() & states[j].manifest.models.keys()
        if has_shared_model and (shared["content"] == shared["content_right"]).all():
            raise _build_rerun_error(states[i], states[j], " and actuals where they overlap")


def _check_repeated_forecasts(states: Sequence[State], keys: pl.DataFrame) -> None:
    """Raise InputError if two states of a backtest have the same forecast of one model."""
    manifests = [state.manifest for state in states]
    if not all(m.series and m.is_time_exact and m.format_version > 1 for m in manifests):
        return
    keys = keys.drop(HORIZON if manifests[0].has_derived_horizon else [], strict=False)
    rows = _read_cells(states, keys).with_row_index()
    for model in dict.fromkeys(name for manifest in manifests for name in manifest.models):
        names = {n for s in states for n in s.table.columns if _is_model_status(n, model)}
        is_predicted = pl.any_horizontal(_read_column(states, n) != cells.NULL for n in names)
        forecasts = (
            rows.filter(is_predicted).group_by("key", "file").agg(pl.sum("rows"), pl.min("index"))
        )
        repeated = forecasts.filter(pl.col("key").is_duplicated()).sort("key", "file")
        # Several rows at a time within one state are observations, which later ones add to.
        if repeated.height and (forecasts["rows"] == 1).all():
            first, second = (states[index].name for index in repeated["file"][:2])
            raise InputError(
                f'"{first}" and "{second}" both have the forecast of "{model}" for '
                f"{format_key(keys[repeated['index'][0]])}, as after a rerun, so it would count "
                "twice. Save a rerun to the same path, or tell the states apart with a key in by=."
            )


def _is_model_status(column: str, model: str) -> bool:
    part, _, name = column.removeprefix(cells.STATUS_PREFIX).partition(" ")
    return column.startswith(cells.STATUS_PREFIX) and part.startswith("model") and name == model


def check_reruns(states: Sequence[State], keys: pl.DataFrame) -> None:
    """Raise InputError if a model has the same rows in two `states`.

    A state of version 1 has only its row counts to be told apart by, whatever its models.
    """
    table = _summarize_cells(states, keys)
    digests = table.group_by("file").agg(pl.col("count", "content").sum()).sort("file")
    by_count: dict[int, State] = {}
    by_content: dict[int, list[State]] = {}
    for index, count, content in digests.iter_rows():
        state = states[index]
        first = by_count.setdefault(count, state)
        versions = (first.manifest.format_version, state.manifest.format_version)
        if first is not state and 1 in versions:
            raise _build_rerun_error(first, state, "")
        for other in by_content.setdefault(content, []):
            if other.manifest.models.keys() & state.manifest.models.keys():
                raise _build_rerun_error(other, state, "")
        by_content[content].append(state)
    _check_partial_reruns(states, table)
    _check_repeated_forecasts(states, keys)


def build_scopes(states: Sequence[State], keys: pl.DataFrame) -> dict[str, pl.Series]:
    """Return `SavedContents.scopes`: for each model, the cells that hold each row once.

    The cells of two sets of models have the same rows if their keys, counts and fingerprints agree.
    """
    model_sets = list(dict.fromkeys(frozenset(state.manifest.models) for state in states))
    if len(model_sets) == 1:
        return {}
    files = _index_files(states)
    set_indices = pl.Series([model_sets.index(frozenset(s.manifest.models)) for s in states])
    has_fingerprint = pl.Series([state.manifest.format_version > 1 for state in states])
    totals = pl.col("rows", "fingerprint").sum().over("key", "set")
    table = _read_cells(states, keys).with_columns(set=set_indices.gather(files))
    table = table.with_columns(totals).select(
        "set",
        content=pl.struct(
            "key",
            "rows",
            "fingerprint",
            pl.when(~has_fingerprint.gather(files)).then("set").alias("own"),
        ).hash(),
    )
    scopes: dict[str, pl.Series] = {}
    for name in sorted(frozenset[str]().union(*model_sets)):
        is_own = pl.col("set").is_in([i for i, names in enumerate(model_sets) if name in names])
        is_first = pl.col("set") == pl.min("set").over("content")
        is_kept = is_own | (is_first & ~is_own.any().over("content"))
        scope = table.select(pl.when(is_kept).then(1.0).alias(f"§scope {name}")).to_series()
        scopes[name] = next((each for each in scopes.values() if each.equals(scope)), scope)
    return scopes if any(scope.has_nulls() for scope in scopes.values()) else {}

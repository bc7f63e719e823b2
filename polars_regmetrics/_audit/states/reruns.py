"""Finds states that have the same rows. It ignores predictions, which a rerun may correct."""

from collections.abc import Sequence

import polars as pl

from polars_regmetrics._audit.states.keys import State
from polars_regmetrics._core.errors import InputError
from polars_regmetrics._state import cells

# Even if half of all nonzero actuals had one value, so many would agree in under 1% of samples.
_MIN_REPEATED_ROWS = 10


def _build_rerun_error(first: State, second: State, extent: str) -> InputError:
    return InputError(
        f'"{first.name}" and "{second.name}" have the same cells and row counts{extent}, as after '
        "a rerun, so their rows would count twice. Remove one or, if they hold different rows, "
        "save them with a key in by= that tells them apart."
    )


def _summarize_cells(states: Sequence[State], keys: pl.DataFrame) -> pl.DataFrame:
    """Return, for each `file` and `key`, hashes of its `count` and of its `content`."""

    def read_column(name: str) -> pl.Series:
        return pl.concat(
            s.table[name].cast(pl.Int64)
            if name in s.table
            else pl.zeros(s.table.height, pl.Int64, eager=True)
            for s in states
        )

    files = pl.concat(pl.repeat(i, s.table.height, eager=True) for i, s in enumerate(states))
    counts, status = read_column(cells.ROWS), read_column(f"{cells.STATUS_PREFIX}actual")
    table = pl.DataFrame(
        {
            "file": files,
            "key": keys.hash_rows() if keys.width else files * 0,
            "rows": counts,
            "nonzero": counts * (status == cells.FINITE),
            "fingerprint": read_column(cells.FINGERPRINT),
        }
    )
    return (
        table.group_by("file", "key")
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


def group_same_rows(states: Sequence[State], keys: pl.DataFrame) -> list[list[int]]:
    """Return the indices of the states that have the same rows, for each set of rows.

    Raises:
        InputError: Two of those have a model in common, or one is of version 1, which has only its
            row counts to be told apart by.
    """
    table = _summarize_cells(states, keys)
    digests = table.group_by("file").agg(pl.col("count", "content").sum()).sort("file")
    by_count: dict[int, State] = {}
    by_content: dict[int, list[int]] = {}
    for index, count, content in digests.iter_rows():
        state = states[index]
        first = by_count.setdefault(count, state)
        if first is not state and 1 in (
            first.manifest.format_version,
            state.manifest.format_version,
        ):
            raise _build_rerun_error(first, state, "")
        for other in (states[i] for i in by_content.setdefault(content, [])):
            if other.manifest.models.keys() & state.manifest.models.keys():
                raise _build_rerun_error(other, state, "")
        by_content[content].append(index)
    _check_partial_reruns(states, table)
    return list(by_content.values())

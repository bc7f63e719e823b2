"""Opens saved states, and runs analyses on their cells."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import cast

import polars as pl

from polars_regmetrics._analysis.base.context import AnalysisContext
from polars_regmetrics._analysis.saving.saved_terms import SavedTerms
from polars_regmetrics._audit.runner import AnalysisRunner
from polars_regmetrics._audit.states.keys import State, concat_hashed_keys, concat_keys
from polars_regmetrics._audit.states.merging import merge_cells
from polars_regmetrics._audit.states.reruns import build_scopes, check_reruns
from polars_regmetrics._audit.states.roles import build_roles
from polars_regmetrics._core.errors import InputError, UnknownNameError
from polars_regmetrics._core.roles import Roles
from polars_regmetrics._engine.execution.dataset import Dataset
from polars_regmetrics._engine.execution.scan_provider import ScanProvider
from polars_regmetrics._engine.execution.stored_provider import StoredProvider
from polars_regmetrics._engine.source import TableSource
from polars_regmetrics._engine.state import cells
from polars_regmetrics._engine.state.manifest import check_mergeable, parse_manifest
from polars_regmetrics._io.files.paths import Paths
from polars_regmetrics._io.state_files import StateFile, open_states


def _attach_roles(roles: Roles, source: TableSource) -> tuple[TableSource, Roles]:
    return source, roles


class StateRunner(AnalysisRunner):
    """Runs analyses on the cells of saved states."""

    def __init__(
        self,
        source: TableSource,
        roles: Roles,
        term_indices: Mapping[str, int],
        resolutions: Mapping[str, str | float],
    ) -> None:
        self._term_indices, self._resolutions = term_indices, resolutions
        super().__init__(source, partial(_attach_roles, roles))

    def _create_provider(self, dataset: Dataset, resources: ExitStack) -> ScanProvider:
        assert self.roles.saved is not None
        return StoredProvider(
            replace(dataset, multiplicity=pl.col(cells.ROWS), resolutions=self._resolutions),
            resources,
            contents=self.roles.saved,
            term_indices=self._term_indices,
        )

    def run_analysis[T](
        self, analyze: Callable[[AnalysisContext], T], key_names: Sequence[str] = ()
    ) -> T:
        try:
            return super().run_analysis(analyze, key_names)
        except UnknownNameError as error:
            if error.kind != "column" or self.roles.saved is None:
                raise
            raise self.roles.saved.build_error(f'The column "{error.name}" is') from None


def _read_states(files: list[StateFile]) -> list[State]:
    states, manifests = [], {}
    for file in files:
        try:
            if file.manifest not in manifests:
                manifests[file.manifest] = parse_manifest(file.manifest, file.name)
        except InputError:
            raise
        except KeyError, TypeError, ValueError:
            raise file.build_damage_error() from None
        states.append(State(file.name, manifests[file.manifest], file.read_cells()))
    # A file without rows has no dtypes by which to tell its time.
    states = [state for state in states if state.table.height] or states[:1]
    check_mergeable([(state.name, state.manifest) for state in states])
    if time := states[0].manifest.time:
        # The order of the files changes neither the order of the models nor the last bits of a sum.
        states.sort(key=lambda s: cast(float, s.table[time].to_physical().min()) or 0)
    return states


def open_state_runner(paths: Paths) -> StateRunner:
    """See `load_state`."""
    states = _read_states(files := open_states(paths))
    keys, manifests = concat_keys(states), [state.manifest for state in states]
    check_reruns(states, keys)
    roles = build_roles(manifests, keys)
    contents = roles.saved
    assert contents is not None
    schema = pl.Schema({**keys.schema, **dict.fromkeys(contents.input_names, pl.Float64())})
    provider = ScanProvider(Dataset(TableSource(pl.DataFrame(schema=schema))), ExitStack())
    saved = SavedTerms(AnalysisContext(provider, roles).with_pooled_rows(), contents.metrics)
    scopes = build_scopes(states, keys)
    table = merge_cells(states, keys, saved).with_columns(
        *{c.name: c for c in scopes.values()}.values(), *concat_hashed_keys(states, keys)
    )
    source = TableSource(table)
    source.paths = [file.path for file in files if file.path]
    contents = replace(contents, scopes={name: column.name for name, column in scopes.items()})
    time, every = manifests[0].time, manifests[0].every
    is_daily = every == "1d" and keys.schema[str(time)] == pl.Date
    is_truncated = not (is_daily or all(manifest.is_time_exact for manifest in manifests))
    resolutions = {time: every} if time and every and is_truncated else {}
    return StateRunner(source, replace(roles, saved=contents), saved.indices, resolutions)

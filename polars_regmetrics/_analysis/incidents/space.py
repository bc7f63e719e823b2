"""What the searches of all models share: the candidates, the slots, and the sums of both."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from polars_regmetrics._analysis.base.context import AnalysisContext
from polars_regmetrics._analysis.base.estimation import assumptions
from polars_regmetrics._analysis.base.estimation.autocorrelation import SLOT
from polars_regmetrics._analysis.base.estimation.estimate import build_estimate
from polars_regmetrics._analysis.base.estimation.sampling import require_finite
from polars_regmetrics._analysis.base.pending import is_pending
from polars_regmetrics._analysis.incidents import mix, signals
from polars_regmetrics._analysis.incidents.signals import Signal
from polars_regmetrics._analysis.incidents.slot_cells import Candidates
from polars_regmetrics._analysis.incidents.timeline import Timeline
from polars_regmetrics._analysis.scoring.evaluate import plan_row_counts
from polars_regmetrics._analysis.segments import candidates
from polars_regmetrics._analysis.segments.grid import Grid, list_initial_ranges
from polars_regmetrics._analysis.segments.search import label_identifiers
from polars_regmetrics._core.arrays import Array, ignore_float_errors
from polars_regmetrics._core.errors import InputError, check_number
from polars_regmetrics._definition.metric import Metric
from polars_regmetrics._definition.naming import resolve_metric
from polars_regmetrics._engine.binning.bins import Binning, build_binning
from polars_regmetrics._engine.binning.profile import ColumnProfile
from polars_regmetrics._engine.planning.grouping import CELL, Grouping, GroupKeys
from polars_regmetrics._engine.planning.plan import AggregateRequest
from polars_regmetrics._engine.planning.specs import ROW_COUNT, AggregateSpec, Sum
from polars_regmetrics._engine.state.aggregate_state import AggregateState, to_arrays
from polars_regmetrics._inference.formula import Sums

MAX_CELL_SLOTS = 100_000_000
"""Of the cells that have enough rows, times the slots. Each takes about 60 bytes."""
MAX_CANDIDATE_SLOTS = 1_000_000_000

_EXTREME_MULTIPLE = 3


@dataclass(frozen=True)
class IncidentOptions:
    """The arguments of `Audit.find_incidents`, validated before any data is read."""

    depth: int = 2
    min_ratio: float = 1.1
    min_rows: int = 30
    fdr: float = 0.05
    k: int = 10
    is_repeated: bool = False

    def __post_init__(self) -> None:
        for name in ("depth", "k", "min_rows"):
            check_number(name, getattr(self, name), at_least=1, whole=True)
        check_number("min_ratio", self.min_ratio, at_least=1)
        check_number("fdr", self.fdr, above=0, below=1)


def sum_slots(sums: Sums, start: int, stop: int) -> Sums:
    """Return the totals of `sums`, which are by slot, from `start` to before `stop`."""
    return {key: values[start:stop].sum(axis=0) for key, values in sums.items()}


def _check_size(
    binnings: Sequence[Binning], depth: int, row_count: float, slot_count: int, min_rows: int
) -> None:
    """Raise InputError if the sums by slot could be too many. Few rows bound their number."""
    range_counts = [
        len(list_initial_ranges(binning, min(depth, len(binnings)))) for binning in binnings
    ]
    candidates.check_search_size(range_counts, depth)
    cell_count = candidate_count = 0.0
    for columns in candidates.list_column_sets(len(binnings), depth):
        labels = [range_counts[c] for c in columns if not binnings[c].ordered_count]
        label_count = min(math.prod(labels), row_count / (2 * min_rows))
        cell_count += label_count * math.prod(
            len(binnings[c].bins) for c in columns if binnings[c].ordered_count
        )
        candidate_count += (
            label_count * math.prod(range_counts[c] for c in columns) / math.prod(labels or [1])
            if all(labels)
            else 0
        )
    if (
        cell_count * slot_count > MAX_CELL_SLOTS
        or candidate_count * slot_count > MAX_CANDIDATE_SLOTS
    ):
        raise InputError(
            f"{len(binnings)} columns at depth {depth} make up to {cell_count:,.0f} cells and "
            f"{candidate_count:,.0f} candidate segments, at each of {slot_count:,} times. The "
            f"limits are {MAX_CELL_SLOTS:,} and {MAX_CANDIDATE_SLOTS:,} over all times. Lower "
            "depth, name fewer columns, or pass fewer dates."
        )


class SearchSpace:
    """Plans the `signals` of `metrics` for each model, and sums them by cell and slot."""

    def __init__(
        self,
        context: AnalysisContext,
        profiles: Sequence[ColumnProfile],
        metrics: Sequence[Metric],
        options: IncidentOptions,
    ) -> None:
        self.timeline = Timeline.from_context(context)
        # Series are not searched unless named, but they come and go as any label does.
        names = [
            n
            for n in assumptions.list_series_columns(context)
            if n not in (p.name for p in profiles)
        ]
        provider, series = context.provider.get_profiles(names)
        context = context.with_provider(provider)
        binnings = [
            build_binning(profile, min_label_rows=options.min_rows * (index < len(profiles)))
            for index, profile in enumerate(label_identifiers(context, [*profiles, *series]))
        ]
        row_count = float(self.timeline.time.row_counts.sum())
        _check_size(
            binnings[: len(profiles)],
            options.depth,
            row_count,
            len(self.timeline),
            options.min_rows,
        )
        context, binnings = candidates.cache_codes(context, binnings)
        provider, (slot,) = context.provider.cache_expressions([self.timeline.key.expr])
        self.context, self._slots = (
            context.with_provider(provider),
            replace(self.timeline.key, expr=slot),
        )
        self._shifts = frozendict[str, float]()
        self.signals = self._plan_signals(metrics)
        sets = candidates.list_column_sets(len(profiles), options.depth)
        self._grouping = candidates.group_by_cells(binnings[: len(profiles)], sets)
        all_sets = [*sets, *candidates.list_column_sets(len(binnings), 2)]
        cells = self._sum_sets(binnings, all_sets, None)
        self.candidates = []
        for columns, offset in zip(sets, self._grouping.offsets, strict=False):
            grid, (codes, sums) = (
                Grid(columns, [binnings[c] for c in columns], offset),
                cells[columns],
            )
            indices = np.ravel_multi_index(codes, [len(b.bins) for b in grid.binnings])
            self.candidates.append(
                Candidates.from_counts(grid, indices, sums[ROW_COUNT.key], 2 * options.min_rows)
            )
        sizes = [len(binning.bins) for binning in binnings]
        if len(self._extreme_slots):
            # A severe incident would pass for the effect of its labels.
            cells = self._sum_sets(binnings, all_sets, ~slot.is_in(self._extreme_slots.tolist()))
        for index, signal in enumerate(self.signals):
            effects = (
                mix.fit_effects(signal, cells, sizes, options.min_ratio) if signal.planned else {}
            )
            signal = replace(signal, row_variance=mix.compute_row_variance(signal, effects, cells))
            self.context, self.signals[index] = mix.add_expected(
                self.context, signal, effects, binnings
            )
        self.cell_table, self.total_table = self.sum_cells(
            [s for x in self.signals for s in x.specs], None
        )

    def _request_sums(
        self,
        specs: Iterable[AggregateSpec],
        grouping: Grouping,
        condition: pl.Expr | None = None,
        *,
        has_slots: bool = True,
    ) -> AggregateState:
        """Return `specs` on the rows of `condition`. All requests have the shifts of the first."""
        provider = self.context.provider
        provider = provider if condition is None else provider.filter_rows(condition)
        request = AggregateRequest(
            (ROW_COUNT, *dict.fromkeys(specs)),
            grouping,
            (self._slots,) * has_slots,
            needs_shared_shifts=True,
        )
        base = AggregateState(tuple(grouping.key_names), pl.DataFrame(), shifts=self._shifts)
        state = provider.get_aggregates(request, base if self._shifts else None)
        self._shifts = state.shifts | self._shifts
        return state

    def _sum_by_slot(
        self, specs: Sequence[AggregateSpec], condition: pl.Expr | None = None
    ) -> Sums:
        table = self._request_sums(specs, GroupKeys(), condition).unit_table
        assert table is not None
        return self.read_slots(table, (ROW_COUNT, *specs))

    def read_slots(self, table: pl.DataFrame, specs: Iterable[AggregateSpec]) -> Sums:
        """Return the sums among `specs` of `table`, as one column with a row for each slot."""
        slots, count = table[SLOT].to_numpy(), len(self.timeline)
        return {
            spec.key: np.bincount(slots, table[spec.key].to_numpy(), count + 1)[
                :count, None
            ].astype(float)
            for spec in specs
            if isinstance(spec, Sum)
        }

    @ignore_float_errors
    def _plan_signals(self, metrics: Sequence[Metric]) -> list[Signal]:
        context, mae = self.context, resolve_metric("mae")
        plans = [
            (
                name,
                context.plan_metric(metric, model),
                signals.plan_error_size(context, name, metric, mae),
            )
            for metric in metrics
            for name, model in context.list_scorable_models(metric).items()
        ]
        counts = {
            name: plan_row_counts(context, name, context.roles.models[name].required_columns)
            for name, *_ in plans
        }
        specs = [
            s
            for _, p, size in plans
            for s in (*build_estimate((p,), 2).specs, *(size.specs if size else ()))
        ]
        sums = self._sum_by_slot(
            [*specs, *(spec for each in counts.values() for spec in each.specs)]
        )
        by_slot, found = {key: values[:, 0] for key, values in sums.items()}, []
        self._is_dated, self._is_settled = ~self.timeline.is_sentinel(), {}
        for name, planned, error_size in plans:
            require_finite(
                name, planned.metric, [by_slot[s.key].sum() for s in planned.sums], "time"
            )
            if by_slot[planned.row_count.key].any():
                found.append(signals.plan_signal(name, planned, error_size, by_slot))
        is_extreme = np.zeros(len(self.timeline), bool)
        for signal in (signal for signal in found if signal.link == "log"):
            means = signal.combine_sums(by_slot) / by_slot[signal.denominator.key]
            if (means > 0).any():
                is_extreme |= means > _EXTREME_MULTIPLE * np.median(means[means > 0])
        self._extreme_slots = np.flatnonzero(is_extreme)
        for name, each in counts.items():
            self._is_settled[name] = ~is_pending(
                by_slot[each.with_actual.key], by_slot[each.total.key]
            )
            if (by_slot[each.with_actual.key] > by_slot[each.predicted.key]).any():
                found.append(signals.plan_unpredicted(name, each))
        return found

    def _sum_sets(
        self,
        binnings: Sequence[Binning],
        sets: Sequence[tuple[int, ...]],
        condition: pl.Expr | None,
    ) -> dict[tuple[int, ...], mix.Cells]:
        """Return the occupied cells of each of `sets`, over all times."""
        if not sets:
            return {}
        grouping = candidates.group_by_cells(binnings, list(dict.fromkeys(sets)))
        specs = (spec for signal in self.signals for spec in signal.specs)
        table = self._request_sums(specs, grouping, condition, has_slots=False).table
        cells, sums, found = (
            table[CELL].to_numpy(),
            to_arrays(table),
            dict[tuple[int, ...], mix.Cells](),
        )
        bounds = np.searchsorted(cells, grouping.offsets)
        for index, columns in enumerate(grouping.sets):
            rows, shape = slice(*bounds[index : index + 2]), [grouping.sizes[c] for c in columns]
            codes = np.unravel_index(cells[rows] - grouping.offsets[index], shape)
            found[columns] = codes, {key: values[rows] for key, values in sums.items()}
        return found

    def sum_cells(
        self, specs: Sequence[AggregateSpec], condition: pl.Expr | None
    ) -> tuple[pl.DataFrame, pl.DataFrame]:
        """Return `specs` on the rows of `condition` by cell and slot, and those of one set."""
        grouping = self._grouping if self._grouping.sets else GroupKeys()
        table = self._request_sums(specs, grouping, condition).unit_table
        assert table is not None
        return table, table.filter(
            pl.col(CELL) < self._grouping.offsets[1]
        ) if self._grouping.sets else table

    def sum_segment(self, signal: Signal, condition: pl.Expr) -> Sums:
        """Return the sums by slot on the rows of `condition`, with those of their variance."""
        specs = [*signal.specs, *(signal.estimate.specs if signal.estimate else ())]
        # The condition of all rows is a literal, on which a Polars filter can fail.
        return self._sum_by_slot(specs, condition & (self._slots.expr < len(self.timeline)))

    def get_usable_slots(self, signal: Signal) -> Array:
        """Return whether each slot has a real date and, unless they never come, its actuals."""
        return np.asarray(self._is_dated & self._is_settled[signal.model])

    @property
    def overall_share(self) -> float:
        """The share of the error rate of all rows. Each depth has as much."""
        return 1 / (1 + len({len(columns) for columns in self._grouping.sets}))

    def get_shares(self, grid_index: int) -> Array:
        """Return each candidate's share of the error rate, which grows with its rows."""
        depth, counts = len(self._grouping.sets[grid_index]), self.candidates[grid_index].row_counts
        set_count = sum(len(columns) == depth for columns in self._grouping.sets)
        return np.asarray(self.overall_share / set_count * counts / counts.sum())

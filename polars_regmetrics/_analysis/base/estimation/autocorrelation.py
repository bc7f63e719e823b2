"""The variance of a group that spans too little time for blocks, borrowed from a longer span.

Within a parent span, each time slot's mean influence is modeled as an AR(1) effect plus row noise.
The model is fitted to a winsorized variogram, so a true change of level barely widens an interval.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import polars as pl

from polars_regmetrics._analysis.base.estimation.estimate import Estimate, build_estimate
from polars_regmetrics._core.arrays import Array, ignore_float_errors
from polars_regmetrics._engine.planning.specs import Sum
from polars_regmetrics._engine.state.aggregate_state import GROUP_INDEX, AggregateState, to_arrays
from polars_regmetrics._inference.distribution import SamplingDistribution
from polars_regmetrics._inference.time_noise import MAX_CORRELATION, get_max_correlation
from polars_regmetrics._inference.variance import PRIOR_DEGREES

SLOT = "§slot"
MAX_SLOT_COUNT = 4000
"""Ten years of days. Longer slots bound the memory beyond that."""
MAX_LAG = 8
"""One more than a week of days."""

_CORRELATIONS = np.linspace(0, MAX_CORRELATION, 17)
_MAX_MEDIAN_MULTIPLE = 20  # About three standard deviations of a normal difference.
_SLOTS_PER_DEGREE = 4


def build_borrowing_estimate(estimate: Estimate) -> Estimate:
    """Return `estimate` for independent rows. Only one model's interval needs a skewness."""
    return build_estimate(estimate.metrics, 3 if len(estimate.metrics) == 1 else 2)


class _EffectModel(NamedTuple):
    """For each parent. Variances are in units of the row noise, where there is any."""

    effect_variance: Array
    correlation: Array
    noise_variance: Array
    slot_count: Array


@dataclass(frozen=True, eq=False)
class ShortGroups:
    """The aggregates of the short groups, and those of their parents by `SLOT`."""

    indices: Array
    """The row of each short group in the state of all groups."""
    state: AggregateState
    slot_counts: dict[Sum, Array]
    """How many slots each short group spans, on the rows of a count, or 0 if it is not short."""
    parent_indices: Array
    parent_state: AggregateState

    @ignore_float_errors
    def update_distribution(
        self, by_time: SamplingDistribution, estimate: Estimate, formula: pl.Expr
    ) -> SamplingDistribution:
        """Return `by_time` with a borrowed distribution for each short group that has one."""
        own = build_borrowing_estimate(estimate).delta_method.estimate_distribution(
            formula, self.state.arrays
        )
        model = _fit_effect_model(self.parent_state, build_estimate(estimate.metrics, 2), formula)
        effect, rho, noise, parent_slots = (values[self.parent_indices] for values in model)
        n = own.effective_size
        length = np.minimum(self.slot_counts[estimate.row_count], n)
        mean_correlation = (
            length * (1 + rho) / (1 - rho) - 2 * rho * (1 - rho**length) / (1 - rho) ** 2
        ) / length**2
        mean_variance = effect * mean_correlation + noise / n
        # The group's own row variance sets the scale, and the parent only the ratio.
        size = (effect + noise - mean_variance) * n / (n - 1) / mean_variance
        effect_share = effect * mean_correlation / mean_variance
        degrees = 1 / (
            1 / own.degrees_of_freedom + effect_share**2 * _SLOTS_PER_DEGREE / parent_slots
        )
        is_borrowed = (length > 0) & (parent_slots >= MAX_LAG) & (size > 1e-6)
        borrowed = SamplingDistribution(
            own.standard_error * np.sqrt(n / size), degrees, own.skewness, size
        )
        return by_time.update_groups(self.indices[is_borrowed], borrowed.select_groups(is_borrowed))


def _fit_effect_model(state: AggregateState, estimate: Estimate, formula: pl.Expr) -> _EffectModel:
    table = state.indexed_unit_table.filter(estimate.row_count.column > 0).sort(GROUP_INDEX, SLOT)
    slot_sums, parents = to_arrays(table), table[GROUP_INDEX].to_numpy()
    total, squares = estimate.delta_method.sum_influence(formula, state.arrays, slot_sums, parents)
    row_counts = slot_sums[estimate.row_count.key]
    within = squares - total**2 / row_counts
    slots = pl.DataFrame(
        {
            "parent": parents,
            "mean": total / row_counts,
            "degrees": row_counts - 1,
            "within": np.where(within > 1e-9 * squares, within, 0.0),
        }
    )
    by_parent = pl.DataFrame(
        {"parent": pl.int_range(state.table.height, dtype=pl.UInt32, eager=True)}
    )
    by_parent = by_parent.join(
        _compute_variogram(slots), on="parent", how="left", maintain_order="left"
    )
    noise, slot_count = (
        by_parent[name].cast(pl.Float64).to_numpy() for name in ("noise", "slot_count")
    )
    lags = np.arange(1, MAX_LAG + 1)
    excess = (
        by_parent.select(map(str, lags)).to_numpy()
        - (noise * by_parent["inverse_size"].to_numpy())[:, None]
    )
    has_lag = np.isfinite(excess)
    excess, shapes = np.nan_to_num(excess), 1 - _CORRELATIONS[:, None] ** lags
    products, norms = (excess @ shapes.T).clip(min=0), has_lag @ (shapes**2).T
    is_allowed = get_max_correlation(slot_count)[:, None] + 1e-9 >= _CORRELATIONS
    best = np.nan_to_num(is_allowed * products**2 / norms).argmax(axis=1)
    effect = np.take_along_axis(products / norms, best[:, None], axis=1)[:, 0]
    return _EffectModel(effect, _CORRELATIONS[best], noise, slot_count)


def _compute_variogram(slots: pl.DataFrame) -> pl.DataFrame:
    """Return, for each parent and lag, half the mean squared difference between slot means."""
    parent, degrees, within = pl.col("parent"), pl.col("degrees"), pl.col("within")
    # With one row per slot, noise and effect cannot be told apart, and all counts as effect.
    typical = (within / degrees.clip(lower_bound=1)).median().over(parent).alias("typical")
    has_noise, differences = pl.col("typical") > 0, {}
    for lag in range(1, MAX_LAG + 1):
        local_noise = (within + within.shift(lag) + PRIOR_DEGREES * pl.col("typical")) / (
            degrees + degrees.shift(lag) + PRIOR_DEGREES
        )
        difference = (
            pl.col("mean").diff(lag) ** 2 / 2 / pl.when(has_noise).then(local_noise).otherwise(1)
        )
        differences[str(lag)] = pl.when(parent == parent.shift(lag)).then(difference)
    columns = pl.col(list(differences))
    limits = {n: _MAX_MEDIAN_MULTIPLE * pl.col(n).median().over(parent) for n in differences}
    # A jump is a change of level and no noise. In a short span, most distant pairs straddle it.
    level = (pl.col("1") > limits["1"]).fill_null(False).cum_sum()
    bounded = (
        pl.when((level == level.shift(lag)) | (lag == 1)).then(
            pl.col(n).clip(upper_bound=limits[n])
        )
        for lag, n in enumerate(differences, start=1)
    )
    return (
        slots.lazy()
        .with_columns(typical)
        .with_columns(**differences)
        .with_columns(bounded)
        .group_by(parent)
        .agg(
            columns.mean(),
            noise=has_noise.first(),
            inverse_size=(1 / (degrees + 1)).mean(),
            slot_count=pl.len(),
        )
        .collect(engine="in-memory")
    )

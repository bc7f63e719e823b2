"""Finds the window of time in which a series is above its earlier level, for many series at once.

Each slot has the sampling noise of its rows. What varies beyond that is AR(1) noise over time,
estimated with the window's own level fitted. Arrays are by slot and then by series.
"""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Literal, NamedTuple

import numpy as np
lazy from scipy.special import stdtr

from polars_regmetrics._core.arrays import Array, ignore_float_errors
from polars_regmetrics._inference.level_changes import MAD_TO_SIGMA
from polars_regmetrics._inference.time_noise import MAX_CORRELATION, estimate_contrast_variance

type Link = Literal["log", "identity", "arcsine"]

MIN_REFERENCE_SLOTS = 5
"""With fewer, the variation between slots is hardly known."""
CLEAR_STATISTIC = 3
"""Shewhart's limit: a daily look passes it by chance about once in two years."""

# Where the slots vary too little to show their correlation, it is taken to be high.
_PRIOR_CORRELATION = 0.6
_UNLIMITED_SIZE = 1e12
# A chance rise of three standard errors then stays below the five that a search needs.
_MAX_RELATIVE_RISE = 1.5


class Rises(NamedTuple):
    """For each series, the slots from `starts` to before `stops`."""

    starts: Array
    stops: Array


@lru_cache(maxsize=8)
def list_windows(slot_count: int) -> tuple[Rises, Rises]:
    """Return lasting and ended windows, of which one overlaps most of any window.

    >>> list_windows(9)[0].starts.tolist()
    [8, 7, 6, 5]
    """
    limit = slot_count - MIN_REFERENCE_SLOTS
    lengths = np.unique(
        np.minimum(np.round(2 ** (np.arange(2 * limit.bit_length() + 1) / 2)), limit)
    )
    ended = [
        (start, start + length)
        for length in (2**power for power in range(limit.bit_length()))
        for start in range(MIN_REFERENCE_SLOTS, slot_count - length, max(length // 2, 1))
    ]
    lasting = Rises(slot_count - lengths.astype(int), np.full(len(lengths), slot_count))
    return lasting, Rises(*np.array(ended, int).reshape(-1, 2).T)


def count_equivalent_windows(rises: Rises, slot_count: int, *, is_repeated: bool) -> Array:
    """Return the factor on each window's p-value, for all that the search tries.

    Each doubling of the length has an equal share of the error rate. Lasting windows have half of
    it, unless the search `is_repeated`: then every window is the lasting one on some day.
    """
    positions = np.minimum(2 * slot_count / (rises.stops - rises.starts), slot_count)
    is_lasting = (rises.stops == slot_count) & (not is_repeated)
    return np.asarray(2 * np.log2(slot_count) * np.where(is_lasting, 2, positions))


class SlotNoise(NamedTuple):
    """The AR(1) noise of a slot beyond its rows' sampling, as similar series show it."""

    variance: float = 0.0
    correlation: float = _PRIOR_CORRELATION


class _Levels(NamedTuple):
    mean: Array
    size: Array
    scale: Array | float


@dataclass(frozen=True, eq=False)
class SlotSeries:
    """The mean `values` of slots with `sizes` effective rows. Higher is worse."""

    values: Array
    sizes: Array
    link: Link
    row_variance: float
    """That of one row, on the scale of `link` and in units of any `scales`."""
    is_two_sided: bool = False
    scales: Array | None = None
    """The size of the errors, to which the noise of a signed value is proportional."""
    noise: SlotNoise = SlotNoise()  # noqa: RUF009

    def select_series(self, indices: Array) -> SlotSeries:
        """Return the series at `indices`."""
        scales = None if self.scales is None else self.scales[:, indices]
        return replace(
            self, values=self.values[:, indices], sizes=self.sizes[:, indices], scales=scales
        )

    @cached_property
    def _running_sums(self) -> list[Array]:
        terms = [self.sizes, self.sizes * self.values]
        terms += [] if self.scales is None else [self.sizes * self.scales]
        sums = [np.zeros((len(self.sizes) + 1, *self.sizes.shape[1:])) for _ in terms]
        for term, total in zip(terms, sums, strict=True):
            np.cumsum(term, axis=0, out=total[1:])
        return sums

    def _get_levels(self, starts: Array | int, stops: Array | int) -> _Levels:
        """Return the levels between bounds that have the axes of `values`, or broadcast to them."""

        def take_rows(sums: Array, bounds: Array | int) -> Array:
            bounds = np.atleast_2d(bounds)
            return (
                sums[bounds[:, 0]] if bounds.shape[1] == 1 else np.take_along_axis(sums, bounds, 0)
            )

        size, total, *scale = (
            take_rows(x, stops) - take_rows(x, starts) for x in self._running_sums
        )
        return _Levels(total / size, size, scale[0] / size if scale else 1.0)

    def _apply_link(self, values: Array) -> Array:
        match self.link:
            case "log":
                return np.asarray(np.log(values))
            case "arcsine":
                return np.asarray(np.arcsin(np.sqrt(values.clip(0, 1))))
        return values

    def _compute_rise(self, inside: _Levels, reference: _Levels) -> Array:
        # Errors that were exactly 0 still give a finite ratio.
        floor = inside.mean / reference.size if self.link == "log" else -np.inf
        rise = self._apply_link(inside.mean) - self._apply_link(np.maximum(reference.mean, floor))
        return np.asarray(abs(rise) if self.is_two_sided else rise)

    def _compute_gain(self, inside: _Levels, reference: _Levels) -> Array:
        """Return twice the log likelihood ratio of the rise, which other rows only dilute."""
        rise = self._compute_rise(inside, reference).clip(min=0)
        deviance = ((inside.mean - reference.mean) * (rise > 0) / reference.scale) ** 2
        deviance = 2 * (np.expm1(rise) - rise) if self.link == "log" else deviance
        return np.asarray(
            np.nan_to_num(deviance / (1 / inside.size + 1 / reference.size), posinf=0)
        )

    @ignore_float_errors
    def compute_rise(self, start: int, stop: int) -> float:
        """Return how far the only series is above its earlier level, on the scale of `link`."""
        return float(
            self._compute_rise(self._get_levels(start, stop), self._get_levels(0, start)).item()
        )

    @ignore_float_errors
    def compute_gains(self, rises: Rises) -> Array:
        """Return how much of the variation in each series its window explains."""
        inside, reference = self._get_levels(*rises), self._get_levels(0, rises.starts)
        return np.asarray(self._compute_gain(inside, reference)[0] / self.row_variance)

    @ignore_float_errors
    def bound_statistics(self, min_size: float) -> Array:
        """Return about the largest z² of any window against all other slots, at little cost."""
        sizes, totals = self.sizes.astype(np.float32), self.sizes.sum(axis=0)
        means = np.einsum("ij,ij->j", self.sizes, self.values) / totals
        units = means if self.link == "log" else np.ones(len(means))
        if self.scales is not None:
            units = np.einsum("ij,ij->j", self.sizes, self.scales) / totals
        deviations = ((self.values - means) / units).astype(np.float32) * sizes
        largest, totals = np.zeros(len(means), np.float32), totals.astype(np.float32)
        # Each round adds neighbors, for windows that are twice as long and overlap by half.
        while len(sizes) > 1:
            pairs = deviations[1:] + deviations[:-1], sizes[1:] + sizes[:-1]
            for total, size in [pairs, (deviations, sizes)][: 1 + (len(sizes) == len(self.sizes))]:
                information = np.maximum(size * (1 - size / totals), np.float32(min_size / 2))
                largest = np.fmax(largest, (total * total / information).max(axis=0))
            # The latest slots matter most, so an odd one is dropped at the start.
            deviations, sizes = (each[(len(each) - 1) % 2 :: 2] for each in pairs)
        # A rare share varies far less than its arcsine, so nothing bounds that.
        return np.where(self.link == "arcsine", np.inf, largest / self.row_variance)

    @ignore_float_errors
    def screen_windows(
        self, windows: Rises, penalties: Array, min_size: float
    ) -> tuple[Rises, Array]:
        """Return each series' best of `windows`, and its z² on rows less the penalty."""
        starts, stops = (bounds[:, None] for bounds in windows)
        inside, reference = self._get_levels(starts, stops), self._get_levels(0, starts)
        squares = self._compute_rise(inside, reference).clip(min=0) ** 2
        squares /= self.row_variance * (
            inside.scale**2 / inside.size + reference.scale**2 / reference.size
        )
        is_valid = (np.minimum(inside.size, reference.size) >= min_size) & (squares >= 0)
        scores = np.where(is_valid, squares - penalties[:, None], -np.inf)
        best = scores.argmax(axis=0)
        return Rises(windows.starts[best], windows.stops[best]), scores[best, np.arange(len(best))]

    def _find_starts(self, stops: Array, min_size: float) -> Array:
        starts = np.arange(MIN_REFERENCE_SLOTS, len(self.values))[:, None]
        inside, reference = self._get_levels(starts, stops), self._get_levels(0, starts)
        is_valid = np.minimum(inside.size, reference.size) >= min_size
        return np.asarray(
            starts[np.where(is_valid, self._compute_gain(inside, reference), -1).argmax(axis=0), 0]
        )

    def _find_stops(self, starts: Array, min_size: float) -> Array:
        stops = np.arange(1, len(self.values) + 1)[:, None]
        inside, reference = self._get_levels(starts, stops), self._get_levels(0, starts)
        # The reference is the same for all stops, so its own noise must not favor a short window.
        gains = self._compute_gain(
            inside, reference._replace(size=reference.size + _UNLIMITED_SIZE)
        )
        return np.asarray(np.where(inside.size >= min_size, gains, -1).argmax(axis=0) + 1)

    @ignore_float_errors
    def refine_windows(self, rises: Rises, min_size: float) -> Rises:
        """Move each window's bounds to the slots that fit best. A lasting one stays lasting."""
        starts, is_lasting = (
            self._find_starts(rises.stops, min_size),
            rises.stops == len(self.values),
        )
        stops = np.where(is_lasting, rises.stops, self._find_stops(starts, min_size))
        return Rises(self._find_starts(stops, min_size), stops)

    @ignore_float_errors
    def trim_start(self, start: int, stop: int) -> int:
        """Return the likeliest start, given both levels. A window can be padded to have rows."""
        before, inside = (self._get_levels(*x).mean[0] for x in ((0, start), (start, stop)))
        threshold = (before + inside) / 2
        if self.link == "log" and before > 0:
            # At this value, gamma distributions with both means have the same density.
            threshold = np.log(inside / before) / (1 / before - 1 / inside)
        terms = (self.values[start:stop, 0] - threshold) * self.sizes[start:stop, 0]
        return stop - 1 - int(np.cumsum((terms * (inside - before))[::-1]).argmax())

    def _list_residuals(self, rises: Rises) -> tuple[Array, Array, Array]:
        """Return each slot's deviation from its level, and the masks before and in the window."""
        slots, has_rows = np.arange(len(self.values))[:, None], self.sizes > 0
        is_before, is_inside = (
            has_rows & (slots < rises.starts),
            has_rows & (slots >= rises.starts) & (slots < rises.stops),
        )
        before, inside = self._get_levels(0, rises.starts), self._get_levels(*rises)
        means, scales = (np.where(is_before, before[i], inside[i]) for i in (0, 2))
        if self.link == "log":
            residuals = self.values / means - 1
        else:
            residuals = (self._apply_link(self.values) - self._apply_link(means)) / scales
        return np.where(is_before | is_inside, np.nan_to_num(residuals), 0), is_before, is_inside

    @ignore_float_errors
    def estimate_noise(self, start: int, stop: int) -> SlotNoise:
        """Return the median noise of the series, with a level fitted to the given window.

        One series alone is too noisy to show it.
        """
        count = self.values.shape[1]
        residuals, is_before, is_inside = self._list_residuals(
            Rises(np.full(count, start), np.full(count, stop))
        )
        has_rows = is_before | is_inside
        weighted, slot_counts = residuals * np.sqrt(self.sizes), has_rows.sum(axis=0)
        sizes = (self.sizes * has_rows).sum(axis=0) / slot_counts
        dispersions = (weighted**2).sum(axis=0) / (slot_counts - 2)
        covariances = (weighted[1:] * weighted[:-1]).sum(axis=0) / (slot_counts - 1)
        # Removing each level biases a covariance down by about this (Marriott and Pope, 1954).
        covariances += 2 * (dispersions + 3 * covariances) / slot_counts
        errors = dispersions * np.sqrt(2 / slot_counts / count)
        parts = np.array([dispersions - self.row_variance, covariances, errors]) / sizes
        if not (is_known := np.isfinite(parts).all(axis=0)).any():
            return SlotNoise()
        variance, covariance, error = np.median(parts[:, is_known], axis=1).clip(min=0)
        correlation = np.nan_to_num((covariance + _PRIOR_CORRELATION * error) / (variance + error))
        return SlotNoise(variance, min(correlation, MAX_CORRELATION))

    def _estimate_dispersion(self, rises: Rises) -> tuple[Array, Array, Array]:
        """Return the variance of a row beyond sampling, and the slots before and in the window."""
        residuals, is_before, is_inside = self._list_residuals(rises)
        counts = is_before.sum(axis=0), is_inside.sum(axis=0)
        squares = self.sizes * residuals**2
        # An earlier incident is no noise, so a slot counts for at most three standard deviations.
        medians = np.ma.median(np.ma.masked_array(squares, ~(is_before | is_inside)), axis=0)
        typical = np.maximum(MAD_TO_SIGMA**2 * medians.filled(0), self.row_variance)
        squares = np.minimum(squares, CLEAR_STATISTIC**2 * typical)
        dispersion = squares.sum(axis=0) / (counts[0] + counts[1] - 2)
        shared = self.noise.variance * self.sizes.sum(axis=0) / (self.sizes > 0).sum(axis=0)
        return np.maximum(dispersion - self.row_variance, shared), *counts

    def _compute_variance(self, levels: _Levels, slot_count: Array, excess: Array) -> Array:
        rho = self.noise.correlation
        inflation = (1 + rho) / (1 - rho) - 2 * rho * (1 - rho**slot_count) / (
            slot_count * (1 - rho) ** 2
        )
        return np.asarray((self.row_variance + excess * inflation) * levels.scale**2 / levels.size)

    @ignore_float_errors
    def compute_p_values(self, rises: Rises, observed: SlotSeries) -> Array:
        """Return the p-value that each series is no higher in its window than before it.

        A relative series also rises where the other rows improve, so its rise is limited by
        that of the `observed` one.
        """
        limits = _MAX_RELATIVE_RISE * observed._compute_rise(
            observed._get_levels(*rises), observed._get_levels(0, rises.starts)
        )
        inside, before = self._get_levels(*rises), self._get_levels(0, rises.starts)
        inside = inside._replace(scale=np.maximum(inside.scale, before.scale))
        excess, before_count, count = self._estimate_dispersion(rises)
        variance = self._compute_variance(inside, count, excess)
        variance += self._compute_variance(before, before_count, excess)
        statistics = (np.minimum(self._compute_rise(inside, before), limits) / np.sqrt(variance))[0]
        p_values = (1 + self.is_two_sided) * stdtr(before_count + count - 2, -statistics)
        is_tested = (before_count >= MIN_REFERENCE_SLOTS) & ~np.isnan(p_values)
        return np.asarray(np.where(is_tested, p_values, 1))

    @ignore_float_errors
    def compute_single_p_value(self, rises: Rises) -> float:
        """Return `compute_p_values` of the only series, with its correlation estimated too."""
        residuals, is_before, is_inside = (x[:, 0] for x in self._list_residuals(rises))
        inside, before = self._get_levels(*rises), self._get_levels(0, rises.starts)
        scales = np.maximum(inside.scale, before.scale), before.scale
        weights = [self.sizes[:, 0] * x / (self.sizes[:, 0] @ x) for x in (is_inside, is_before)]
        coefficients = np.ravel(weights[0] * scales[0] - weights[1] * scales[1])
        is_used = is_before | is_inside
        variance, degrees = estimate_contrast_variance(
            *(1.0 * x[None, is_used] for x in (residuals, coefficients, is_inside))
        )
        statistic = self._compute_rise(inside, before).item() / np.sqrt(variance[0])
        return float(np.nan_to_num((1 + self.is_two_sided) * stdtr(degrees[0], -statistic), nan=1))

    @ignore_float_errors
    def find_end(self, rises: Rises, min_size: float) -> int:
        """Return where the only series is shown to be back, or else the number of its slots."""
        slot_count, start, stop = len(self.values), int(rises.starts[0]), int(rises.stops[0])
        # What follows an ended window by more than its length may be another incident.
        limit = min(stop + max(stop - start, MIN_REFERENCE_SLOTS), slot_count)
        stops = np.arange(start + 1, limit)[:, None] if stop == slot_count else np.array([[stop]])
        inside, tail = self._get_levels(start, stops), self._get_levels(stops, limit)
        before = self._get_levels(0, start)
        rises_by_part = [self._compute_rise(part, before)[:, 0] for part in (inside, tail)]
        drops = rises_by_part[0] - rises_by_part[1].clip(min=0)
        is_back = (drops > rises_by_part[1]) & (tail.size[:, 0] >= min_size)
        if not is_back.any():
            return slot_count if limit == slot_count else stop
        sizes = 1 / (1 / inside.size + 1 / tail.size)[:, 0]
        best = np.where(is_back, (rises_by_part[0] - rises_by_part[1]) ** 2 * sizes, -1).argmax()
        end = int(stops[best, 0])
        if limit < slot_count:
            return end
        excess, *_ = self._estimate_dispersion(Rises(np.array([start]), np.array([end])))
        errors = [
            self._compute_variance(self._get_levels(a, b), np.array(b - a), excess).item()
            for a, b in ((start, end), (end, limit), (0, start))
        ]
        is_lower = drops[best] >= CLEAR_STATISTIC * np.sqrt(errors[0] + errors[1])
        is_still_high = rises_by_part[1][best] >= CLEAR_STATISTIC * np.sqrt(errors[1] + errors[2])
        return end if is_lower and not is_still_high else slot_count

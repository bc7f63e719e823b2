"""Reference implementations of every metric: scikit-learn, SciPy, or the formula in NumPy."""

import numpy as np
import polars as pl
from scipy import special, stats
from sklearn import metrics as sk

from tests.helpers import METRIC_ARGUMENTS, get_base_name


class Sample:
    def __init__(self, frame, weight):
        self.y, self.p, self.lo, self.hi, self.base, self.scale = (
            frame.select("y", "p", "q10", "q90", "base", "scale").to_numpy().T
        )
        self.w = frame[weight].to_numpy() if weight else None
        self.counts = frame[weight].to_numpy().astype(int) if weight else 1
        self.e = self.y - self.p
        self.ape = np.abs(self.e / self.y)

    def call_sklearn(self, function, predicted=None, **options):
        predicted = self.p if predicted is None else predicted
        return function(self.y, predicted, sample_weight=self.w, **options)

    def expand_rows(self, x):
        """Repeat each value of `x` by its integer weight."""
        return np.repeat(x, self.counts)

    def mean(self, x):
        return self.expand_rows(x).mean()

    def quantile(self, x, q):
        method = "linear" if self.w is None else "averaged_inverted_cdf"
        return np.quantile(self.expand_rows(x), q, method=method)


def compute_nrmse(sample, by):
    y = sample.expand_rows(sample.y)
    iqr = sample.quantile(sample.y, 0.75) - sample.quantile(sample.y, 0.25)
    scale = {"mean": y.mean(), "range": np.ptp(y), "std": y.std(), "iqr": iqr}[by]
    return sample.call_sklearn(sk.root_mean_squared_error) / scale


def compute_tail_share(sample, fraction=0.1, power=2):
    absolute_errors, tail_count = np.abs(sample.e), max(1, int(fraction * len(sample.e)))
    first, last = (stats.rankdata(-absolute_errors, method) for method in ("min", "max"))
    tail_weights = ((tail_count - first + 1) / (last - first + 1)).clip(0, 1)
    return sample.mean(tail_weights * absolute_errors**power) / sample.mean(absolute_errors**power)


def compute_gini(sample):
    def compute_lorenz_area(order):
        # Rows with a tied score share their actuals, which draws a straight Lorenz segment.
        frame = pl.DataFrame(
            {"y": sample.expand_rows(sample.y), "score": sample.expand_rows(order)}
        ).sort("score", descending=True)
        lorenz = frame.select(pl.col("y").mean().over("score").cum_sum() / pl.col("y").sum())
        return np.trapezoid(np.r_[0, lorenz["y"]], dx=1 / frame.height) - 0.5

    return compute_lorenz_area(sample.p) / compute_lorenz_area(sample.y)


def compute_kge(sample):
    y, p = sample.expand_rows(sample.y), sample.expand_rows(sample.p)
    parts = [stats.pearsonr(y, p).statistic, p.std() / y.std(), p.mean() / y.mean()]
    return 1 - np.linalg.norm(np.subtract(parts, 1))


def compute_ccc(sample):
    (vy, cov), (_, vp) = np.cov(sample.expand_rows(sample.y), sample.expand_rows(sample.p), ddof=0)
    return 2 * cov / (vy + vp + (sample.mean(sample.y) - sample.mean(sample.p)) ** 2)


def compute_interval_score(sample, level, scale=None):
    alpha = 1 - level
    below, above = (
        (sample.lo - sample.y) * (sample.y < sample.lo),
        (sample.y - sample.hi) * (sample.y > sample.hi),
    )
    return sample.mean(
        (sample.hi - sample.lo + 2 / alpha * (below + above)) / (sample.scale if scale else 1)
    )


def compute_wis(sample):
    levels = {0.1: sample.lo, 0.5: sample.p, 0.9: sample.hi}
    return 2 * np.mean(
        [sample.call_sklearn(sk.mean_pinball_loss, q, alpha=level) for level, q in levels.items()]
    )


def compute_baseline_ratio(sample, function):
    return sample.call_sklearn(function) / sample.call_sklearn(function, sample.base)


def compute_cod(sample):
    ratios = sample.expand_rows(sample.p / sample.y)
    return np.abs(ratios - np.median(ratios)).mean() / np.median(ratios)


def compute_prb(sample):
    y, p = sample.expand_rows(sample.y), sample.expand_rows(sample.p)
    median = np.median(p / y)
    return stats.linregress(np.log2((y + p / median) / 2), (p / y - median) / median).slope


_REFERENCES = {
    "mean_actual": lambda sample: sample.mean(sample.y),
    "mean_predicted": lambda sample: sample.mean(sample.p),
    "total_weight": lambda sample: len(sample.expand_rows(sample.y)),
    "actual_to_expected": lambda sample: sample.mean(sample.y) / sample.mean(sample.p),
    "median_ratio": lambda sample: np.median(sample.expand_rows(sample.p / sample.y)),
    "cod": compute_cod,
    "prd": lambda sample: (
        sample.mean(sample.p / sample.y) * sample.mean(sample.y) / sample.mean(sample.p)
    ),
    "prb": compute_prb,
    "mae": lambda sample: sample.call_sklearn(sk.mean_absolute_error),
    "mse": lambda sample: sample.call_sklearn(sk.mean_squared_error),
    "rmse": lambda sample: sample.call_sklearn(sk.root_mean_squared_error),
    "bias": lambda sample: sample.mean(sample.e),
    "mbe": lambda sample: sample.mean(sample.e),
    "total_error": lambda sample: sample.expand_rows(sample.e).sum(),
    "tracking_signal": lambda sample: (
        sample.expand_rows(sample.e).sum() / sample.call_sklearn(sk.mean_absolute_error)
    ),
    "error_std": lambda sample: sample.expand_rows(sample.e).std(),
    "error_skew": lambda sample: stats.skew(sample.expand_rows(sample.e)),
    "error_kurtosis": lambda sample: stats.kurtosis(sample.expand_rows(sample.e)),
    "median_error": lambda sample: np.median(sample.expand_rows(sample.e)),
    "error_quantile": lambda sample, q: sample.quantile(sample.e, q),
    "median_ae": lambda sample: sample.call_sklearn(sk.median_absolute_error),
    "quantile_ae": lambda sample, q: sample.quantile(np.abs(sample.e), q),
    "max_ae": lambda sample: sk.max_error(sample.y, sample.p),
    "power_error": lambda sample, power: stats.pmean(np.abs(sample.e), power, weights=sample.w),
    "huber": lambda sample, delta: sample.mean(special.huber(delta, sample.e)),
    "pseudo_huber": lambda sample, delta: sample.mean(special.pseudo_huber(delta, sample.e)),
    "log_cosh": lambda sample: sample.mean(np.log(np.cosh(sample.e))),
    "pinball": lambda sample, tau: sample.call_sklearn(sk.mean_pinball_loss, alpha=tau),
    "expectile": lambda sample, tau: sample.mean(
        np.where(sample.e > 0, tau, 1 - tau) * sample.e**2
    ),
    "asymmetric_mae": lambda sample, under, over: sample.mean(
        np.where(sample.e > 0, under, over) * np.abs(sample.e)
    ),
    "epsilon_insensitive": lambda sample, epsilon: sample.mean(
        np.maximum(np.abs(sample.e) - epsilon, 0)
    ),
    "linex": lambda sample, a: sample.mean(np.expm1(a * sample.e) - a * sample.e),
    "within": lambda sample, tolerance: sample.mean(np.abs(sample.e) <= tolerance),
    "over_rate": lambda sample: sample.mean(sample.p > sample.y),
    "under_rate": lambda sample: sample.mean(sample.p < sample.y),
    "outlier_rate": lambda sample, k: sample.mean(
        np.abs(sample.e) > k * sample.expand_rows(sample.e).std()
    ),
    "tail_share": compute_tail_share,
    "mase": lambda sample, scale: sample.mean(np.abs(sample.e) / sample.scale),
    "msse": lambda sample, scale: sample.mean(sample.e**2 / sample.scale),
    "rmsse": lambda sample, scale: sample.mean(sample.e**2 / sample.scale) ** 0.5,
    "mape": lambda sample: sample.call_sklearn(sk.mean_absolute_percentage_error),
    "median_ape": lambda sample: np.median(sample.expand_rows(sample.ape)),
    "rmspe": lambda sample: sample.mean(sample.ape**2) ** 0.5,
    "maape": lambda sample: sample.mean(np.arctan(sample.ape)),
    "within_percent": lambda sample, tolerance: sample.mean(sample.ape <= tolerance),
    "mpe": lambda sample: sample.mean(sample.e / sample.y),
    "percent_bias": lambda sample: sample.mean(sample.e) / sample.mean(sample.y),
    "wape": lambda sample: sample.mean(np.abs(sample.e)) / sample.mean(np.abs(sample.y)),
    "smape": lambda sample: sample.mean(
        2 * np.abs(sample.e) / (np.abs(sample.y) + np.abs(sample.p))
    ),
    "nrmse": compute_nrmse,
    "msle": lambda sample, base=np.e: (
        sample.call_sklearn(sk.mean_squared_log_error) / np.log(base) ** 2
    ),
    "rmsle": lambda sample, base=np.e: (
        sample.call_sklearn(sk.root_mean_squared_log_error) / np.log(base)
    ),
    "r2": lambda sample: sample.call_sklearn(sk.r2_score),
    "adjusted_r2": lambda sample, n_features: (
        1
        - (1 - sample.call_sklearn(sk.r2_score))
        * (len(sample.y) - 1)
        / (len(sample.y) - n_features - 1)
    ),
    "explained_variance": lambda sample: sample.call_sklearn(sk.explained_variance_score),
    "pearson": lambda sample: (
        stats.pearsonr(sample.expand_rows(sample.y), sample.expand_rows(sample.p)).statistic
    ),
    "spearman": lambda sample: (
        stats.spearmanr(sample.expand_rows(sample.y), sample.expand_rows(sample.p)).statistic
    ),
    "ccc": compute_ccc,
    "kge": compute_kge,
    "calibration_slope": lambda sample: (
        stats.linregress(sample.expand_rows(sample.p), sample.expand_rows(sample.y)).slope
    ),
    "gini": compute_gini,
    "poisson_deviance": lambda sample: sample.call_sklearn(sk.mean_poisson_deviance),
    "gamma_deviance": lambda sample: sample.call_sklearn(sk.mean_gamma_deviance),
    "tweedie_deviance": lambda sample, power: sample.call_sklearn(
        sk.mean_tweedie_deviance, power=power
    ),
    "d2_absolute_error": lambda sample: sample.call_sklearn(sk.d2_absolute_error_score),
    "d2_pinball": lambda sample, tau: sample.call_sklearn(sk.d2_pinball_score, alpha=tau),
    "d2_tweedie": lambda sample, power: sample.call_sklearn(sk.d2_tweedie_score, power=power),
    "relative_mae": lambda sample, baseline: compute_baseline_ratio(sample, sk.mean_absolute_error),
    "relative_rmse": lambda sample, baseline: compute_baseline_ratio(
        sample, sk.root_mean_squared_error
    ),
    "coverage": lambda sample, level: sample.mean(
        (sample.lo <= sample.y) & (sample.y <= sample.hi)
    ),
    "below_rate": lambda sample, level: sample.mean(sample.y < sample.lo),
    "above_rate": lambda sample, level: sample.mean(sample.y > sample.hi),
    "interval_width": lambda sample, level: sample.mean(sample.hi - sample.lo),
    "interval_score": compute_interval_score,
    "wis": compute_wis,
    "msis": compute_interval_score,
    "scaled_pinball": lambda sample, scale: sum(
        sk.mean_pinball_loss(
            sample.y / sample.scale, q / sample.scale, alpha=level, sample_weight=sample.w
        )
        / 3
        for level, q in [(0.1, sample.lo), (0.5, sample.p), (0.9, sample.hi)]
    ),
    "wis_dispersion": lambda sample: sample.mean(0.1 * (sample.hi - sample.lo)) / 1.5,
    "wis_overprediction": lambda sample: (
        sample.mean((sample.lo - sample.y).clip(0) + 0.5 * (sample.p - sample.y).clip(0)) / 1.5
    ),
    "wis_underprediction": lambda sample: (
        sample.mean((sample.y - sample.hi).clip(0) + 0.5 * (sample.y - sample.p).clip(0)) / 1.5
    ),
    # The samples are p, p and 2p.
    "crps": lambda sample, estimator="empirical": sample.mean(
        (2 * abs(sample.e) + abs(sample.e - sample.p)) / 3
        - 2 * abs(sample.p) / (6 if estimator == "fair" else 9)
    ),
    "wql": lambda sample: compute_wis(sample) / sample.mean(np.abs(sample.y)),
    "crossing_rate": lambda sample: sample.mean((sample.lo > sample.p) | (sample.p > sample.hi)),
}


_PREDICTION_COLUMNS = {
    "coverage": ["q10", "q90"],
    "below_rate": ["q10"],
    "above_rate": ["q90"],
    "interval_width": ["q10", "q90"],
    "interval_score": ["q10", "q90"],
    "msis": ["q10", "q90"],
    **{name: ["q10", "p", "q90"] for name in ("wis", "wql", "scaled_pinball", "wis_dispersion")},
    **{f"wis_{side}prediction": ["q10", "p", "q90"] for side in ("over", "under")},
    "crossing_rate": ["q10", "p", "q90"],
}


def list_input_columns(metric, weight=None):
    """Return the columns of `build_sample_frame` that `metric` reads."""
    extras = [name for name in ("scale", "base") if name in METRIC_ARGUMENTS[metric]]
    predictions = _PREDICTION_COLUMNS.get(get_base_name(metric), ["p"])
    return ["y", *predictions, *extras, *([weight] if weight else [])]


def compute_reference(frame, metric, weight=None):
    """Return the expected value of `metric`, or None without scored rows. Weights are integers."""
    frame = frame.drop_nulls(list_input_columns(metric, weight))
    if weight:
        frame = frame.filter(pl.col(weight) > 0)
    if frame.is_empty():
        return None
    reference = _REFERENCES[get_base_name(metric)]
    return float(reference(Sample(frame, weight), *METRIC_ARGUMENTS[metric]))

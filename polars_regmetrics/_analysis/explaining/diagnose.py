"""The shape of the errors, and which metric should lead."""

from dataclasses import dataclass

import polars as pl

from polars_regmetrics import metrics
from polars_regmetrics._analysis.base.context import AnalysisContext, resolve_keys
from polars_regmetrics._analysis.explaining.error_families import (
    FAMILY_STATISTICS,
    Rule,
    list_family_rules,
)
from polars_regmetrics._analysis.scoring.evaluate import evaluate_groups
from polars_regmetrics._core.columns import Columns
from polars_regmetrics._definition.metric import Metric, MetricDefinition
from polars_regmetrics._definition.rows import Rows
from polars_regmetrics.metrics._distribution import compute_skewness

_RESULT_COLUMNS = (
    "predicted", "n", "mae", "mse", "rmse", "rmse_over_mae", "p95_ae", "max_ae", "outlier_rate",
    "top10_share_mse", "top10_share_mae", "error_skew", "error_kurtosis", "actual_skew",
    "recommended", "reasons",
)  # fmt: skip


def _compute_actual_skewness(rows: Rows) -> pl.Expr:
    # Reading the error restricts the metric to the rows that the model predicted.
    _ = rows.error
    return compute_skewness(rows, rows.actual)


_ACTUAL_SKEWNESS = MetricDefinition(_compute_actual_skewness)()
_ERROR_METRICS = frozendict(
    mae=metrics.mae(),
    mse=metrics.mse(),
    rmse=metrics.rmse(),
    p95_ae=metrics.quantile_ae(0.95),
    max_ae=metrics.max_ae(),
    outlier_rate=metrics.outlier_rate(),
    top10_share_mse=metrics.tail_share(0.1, 2),
    top10_share_mae=metrics.tail_share(0.1, 1),
    bias=metrics.bias(),
    error_skew=metrics.error_skew(),
    error_kurtosis=metrics.error_kurtosis(),
)


@dataclass(frozen=True)
class Preferences:
    """The keyword arguments of `Audit.diagnose`: what the data cannot tell."""

    large_errors_catastrophic: bool = False
    outliers_are_noise: bool | None = None
    needs_plain_units: bool = False


def describe_errors(
    context: AnalysisContext, by: Columns, preferences: Preferences, **other_metrics: Metric
) -> pl.DataFrame:
    """See `Audit.diagnose`. `other_metrics` share its scans, and become the last columns."""
    context.require_rows("The distribution of the errors")
    keys = resolve_keys(context.schema, by, _RESULT_COLUMNS)
    has_actual = context.roles.actual is not None
    requested_metrics = _ERROR_METRICS | ({"actual_skew": _ACTUAL_SKEWNESS} if has_actual else {})
    requested_metrics |= FAMILY_STATISTICS if has_actual else {}
    table = evaluate_groups(
        context.with_point_models().with_pooled_rows(),
        keys.grouping,
        requested_metrics | other_metrics,
        None,
    )
    if not has_actual:
        table = table.with_columns(actual_skew=pl.lit(None, pl.Float64))
    table = table.with_columns(rmse_over_mae=pl.col("rmse") / pl.col("mae"))
    family_rules = list_family_rules() if has_actual and not preferences.needs_plain_units else []
    # As columns, the large conditions are planned once instead of once per use.
    conditions = {f"§rule{index}": rule[0] for index, rule in enumerate(family_rules)}
    table = table.with_columns(pl.col(*FAMILY_STATISTICS).fill_nan(None)) if has_actual else table
    table = table.with_columns(**conditions)
    family_rules = [
        (pl.col(n), *rule[1:]) for n, rule in zip(conditions, family_rules, strict=True)
    ]
    table = table.with_columns(_build_recommendation(preferences, family_rules))
    return keys.rename_keys(
        table.select(*keys.grouping.key_names, *_RESULT_COLUMNS, *other_metrics)
    )


def _exceeds_limit(value: pl.Expr, limit: float) -> pl.Expr:
    # Polars sorts NaN above every number.
    return (value.fill_nan(None) > limit).fill_null(False)


def _list_heavy_tail_rules() -> list[tuple[pl.Expr, pl.Expr]]:
    """Return each condition that indicates heavy tails, with its sentence."""
    outlier_rate, tail_share, kurtosis, ratio = map(
        pl.col, ("outlier_rate", "top10_share_mse", "error_kurtosis", "rmse_over_mae")
    )
    outlier_text = "{}% of the errors are outliers, beyond three standard deviations."
    tail_text = "The largest tenth of the errors carries {}% of the squared error."
    kurtosis_text = "The errors have heavy tails: excess kurtosis is {}."
    return [
        (
            _exceeds_limit(outlier_rate, 0.05),
            pl.format(outlier_text, (100 * outlier_rate).round(1)),
        ),
        (_exceeds_limit(tail_share, 0.5), pl.format(tail_text, (100 * tail_share).round(1))),
        (_exceeds_limit(kurtosis.abs(), 3), pl.format(kurtosis_text, kurtosis.round(1))),
        (_exceeds_limit(ratio, 1.5), pl.format("RMSE is {} times MAE.", ratio.round(2))),
    ]


def _list_decision_rules(
    preferences: Preferences, has_heavy_tails: pl.Expr, family_rules: list[Rule]
) -> list[tuple[pl.Expr | bool, str | None, pl.Expr | str]]:
    """Return each condition, the metric that it recommends and the reason, in priority order."""
    is_noise, skewness = preferences.outliers_are_noise, pl.col("actual_skew")
    skew_text = "The target is skewed ({}): MAE rewards its median, where MSE rewards its mean."
    return [
        (pl.col("n") == 0, None, "No row has both an actual and a prediction."),
        (
            ~pl.col("mae").is_finite(),
            None,
            "Some errors are NaN or infinite: fix those rows first.",
        ),
        (
            preferences.large_errors_catastrophic,
            "rmse",
            "Large errors are catastrophic, and RMSE weighs them most.",
        ),
        (
            is_noise is True,
            "mae",
            "The outliers are noise, and MAE resists them. To train, Huber is the smooth choice.",
        ),
        *family_rules,
        (
            has_heavy_tails & (is_noise is False),
            "rmse",
            "The large errors are real, and RMSE keeps them in view.",
        ),
        (
            has_heavy_tails,
            "both",
            "Are the large errors real, or noise? If they are real, MAE alone would hide them.",
        ),
        (_exceeds_limit(skewness.abs(), 1), "mae", pl.format(skew_text, skewness.round(1))),
        (
            preferences.needs_plain_units,
            "mae",
            "MAE is the plain average miss, in the target's units.",
        ),
        (True, "rmse", "The errors are well behaved, so MAE and RMSE tell the same story."),
    ]


def _build_recommendation(preferences: Preferences, family_rules: list[Rule]) -> list[pl.Expr]:
    """Return the columns `recommended` and `reasons`."""
    tail_rules = _list_heavy_tail_rules()
    has_heavy_tails = pl.any_horizontal(condition for condition, _ in tail_rules)
    recommended = reason = pl.lit(None, pl.String)
    rules = _list_decision_rules(preferences, has_heavy_tails, family_rules)
    for condition, name, text in reversed(rules):
        recommended = pl.when(condition).then(pl.lit(name, pl.String)).otherwise(recommended)
        sentence = pl.lit(text) if isinstance(text, str) else text
        reason = pl.when(condition).then(sentence).otherwise(reason)
    # The outlier rate is measured from zero, so a constant offset raises it too.
    is_offset = tail_rules[0][0] & (2 * pl.col("bias") ** 2 > pl.col("mse"))
    offset_text = pl.lit("Most of the error is a steady bias, not scatter: correct that first.")
    evidence = (pl.when(c).then(text) for c, text in [(is_offset, offset_text), *tail_rules])
    reasons = pl.concat_list(*evidence, reason).list.drop_nulls()
    return [recommended.alias("recommended"), reasons.alias("reasons")]

import polars as pl

from tests.helpers import (
    build_sample_frame,
    compute_score,
    for_each_metric,
    for_each_weight,
    match_approx,
)
from tests.metrics.references import compute_reference


@for_each_metric
@for_each_weight
def test_metric_matches_reference_implementation(metric, weight):
    for seed, row_count in enumerate([8, 21]):
        frame = build_sample_frame(row_count, seed).with_columns((pl.col("w") * 2).round())
        if seed:
            frame = frame.select(pl.all().round())  # Rounding creates ties.
        expected = compute_reference(frame, metric, weight)
        assert compute_score(frame, metric, weight) == match_approx(expected), seed

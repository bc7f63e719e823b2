"""The best set of `rank_models`, against the model confidence set of arch's bootstrap."""

from functools import partial

import numpy as np
import polars as pl
lazy from arch.bootstrap import MCS

import polars_regmetrics as prm
from benchmarks.datasets import sample_ar1
from benchmarks.scorecard.cases import ALPHA, Case

_TIME_COUNT = 300
SCENARIOS = {
    "two best of 4": [1, 1, 1.5, 2],
    "three best of 8": [1, 1, 1, 1.5, 1.5, 2, 2, 3],
}


def exclude_model(scales, seed, factor):
    """Return whether `rank_models` and arch exclude a model with `factor` times the errors."""
    rng = np.random.default_rng(seed)
    shared, *own = sample_ar1(rng, (1 + len(scales), _TIME_COUNT), 0.5)
    errors = (shared + 0.7 * np.array(own)).T * [factor * scales[0], *scales[1:]]
    frame = pl.DataFrame(errors).with_row_index("t")
    table = prm.audit(frame, error=frame.columns[1:], time="t").rank_models("mae")
    confidence_set = MCS(np.abs(errors), size=ALPHA, reps=300, seed=seed)
    confidence_set.compute()
    return not table.filter(predicted="column_0")["in_best_set"][
        0
    ], 0 not in confidence_set.included


CASES = [
    Case(
        f"300 steps, AR(1) 0.5, {name}",
        "rank_models",
        partial(exclude_model, scales),
        1.2,
        "arch's MCS",
        0.25,
    )
    for name, scales in SCENARIOS.items()
]

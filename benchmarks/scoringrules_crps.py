"""scoringrules' best milliseconds and its mean CRPS, as a script: NPZ_PATH."""

import sys
import timeit
from functools import partial
from itertools import product

import numpy as np
import scoringrules

with np.load(sys.argv[1]) as arrays:
    compute_scores = partial(scoringrules.crps_ensemble, arrays["y"], arrays["x"])
calls = [
    partial(compute_scores, estimator=estimator, backend=backend)
    for estimator, backend in product(["qd", "pwm"], ["numba", "numpy"])
]
seconds = min(min(timeit.repeat(call, number=1, repeat=5)) for call in calls)
print(1000 * seconds, calls[0]().mean())

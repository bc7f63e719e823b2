"""Why a model errs: the shape of its errors, its calibration, and what changed."""

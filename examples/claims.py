"""Audit claim-frequency models with exposure weights: calibration, lift and a changed portfolio."""

from pathlib import Path

import numpy as np
import polars as pl
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import PoissonRegressor

import polars_regmetrics as prm

# Simulated policies. In 2026 more drivers are young, and claims in the port region double.
rng, n = np.random.default_rng(0), 60_000
year, region = rng.choice([2024, 2025, 2026], n), rng.integers(0, 4, n)
age = (18 + rng.gamma(np.where(year == 2026, 2.2, 3), 9)).round()
power, exposure = rng.integers(4, 13, n), rng.uniform(0.1, 1, n)
frequency = 0.12 * (1 + 3 * np.exp((18 - age) / 8)) * 1.08 ** (power - 7)
frequency *= np.array([1, 1.3, 0.8, 1.1])[region] * np.where((year == 2026) & (region == 3), 2, 1)
policies = pl.DataFrame(
    {
        "year": year,
        "region": np.array(["north", "city", "hills", "port"])[region],
        "age": age,
        "power": power,
        "exposure": exposure,
        "frequency": rng.poisson(frequency * exposure) / exposure,
    }
)

features, is_training_row = np.c_[age / 10, power / 4, np.eye(4)[region]], year == 2024
models = {
    "glm": PoissonRegressor(alpha=1e-4),
    "gbm": HistGradientBoostingRegressor(loss="poisson", max_depth=2, random_state=0),
}
for name, model in models.items():
    target = policies["frequency"].filter(is_training_row)
    model.fit(features[is_training_row], target, sample_weight=exposure[is_training_row])
    policies = policies.with_columns(pl.Series(name, model.predict(features)))

audit = prm.audit(
    policies.filter(~is_training_row), actual="frequency", predicted=list(models), weight="exposure"
)
metric = "poisson_deviance"
pl.Config(tbl_cols=12, float_precision=4, tbl_width_chars=140)
print(audit.diagnose()["predicted", "recommended"])
print(audit.evaluate("year", metrics=["total_weight", "actual_to_expected", "gini", metric]))
print(audit.compute_calibration(baseline="glm", bin_count=5))
print(audit.decompose_score(metric))
effects = audit.decompose_change("year", 2025, "region", metric=metric)
print(effects["predicted", "region", "mix_effect", "rate_effect", "q_value"])
degraded = audit.find_degraded_segments("year", 2025, metric=metric)
print(degraded["predicted", "segment", "value", "reference_value"])

Path("build").mkdir(exist_ok=True)
report = audit.report(baseline="glm", metric=metric, split="year", reference=2025, title="Claims")
print(f"The report is at {report.save('build/claims.html').resolve()}")

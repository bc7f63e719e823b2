"""Fit a linear model with three loss functions on data with 10% outliers."""

from pathlib import Path

import numpy as np
import polars as pl
from scipy.optimize import minimize

import polars_regmetrics as prm

rng = np.random.default_rng(0)
TRUE_COEFFICIENTS = np.array([1.0, 2.0, -3.0])


def generate_data(row_count, outlier_fraction):
    x = np.column_stack([np.ones(row_count), rng.normal(size=(row_count, 2))])
    noise = rng.normal(size=row_count) + 30 * (rng.random(row_count) < outlier_fraction)
    return x, x @ TRUE_COEFFICIENTS + noise


def fit_coefficients(x, y, loss):
    def compute_loss_and_gradient(coefficients):
        errors = pl.DataFrame({"e": y - x @ coefficients})
        rows = errors.select(loss=prm.reg("e").loss(loss), gradient=prm.reg("e").gradient(loss))
        return rows["loss"].mean(), x.T @ rows["gradient"].to_numpy() / len(y)

    return minimize(compute_loss_and_gradient, np.zeros(3), jac=True, method="L-BFGS-B").x


training = generate_data(2000, outlier_fraction=0.1)
fitted = {loss: fit_coefficients(*training, loss) for loss in ("mse", "mae", "huber")}
test_sets = {
    "clean": generate_data(5000, outlier_fraction=0),
    "contaminated": generate_data(5000, outlier_fraction=0.1),
}
predictions = pl.concat(
    pl.DataFrame({"test": name, "y": y, **{loss: x @ b for loss, b in fitted.items()}})
    for name, (x, y) in test_sets.items()
)

audit = predictions.reg.audit(actual="y", predicted=list(fitted))
scores = audit.evaluate("test", metrics=["mae", "rmse"], ci=0.95)
distance = {loss: float(np.linalg.norm(b - TRUE_COEFFICIENTS)) for loss, b in fitted.items()}
print(
    scores.select(
        "test", "predicted", "mae", "rmse", from_truth=pl.col("predicted").replace_strict(distance)
    )
)
Path("build").mkdir(exist_ok=True)
prm.report.metric_chart(scores, "mae").save("build/robust_training.svg")

"""The arguments of a report."""

from dataclasses import dataclass

from polars_regmetrics._core.columns import Column, Columns
from polars_regmetrics._definition.metric import Metric

CONFIDENCE_LEVEL = 0.95
MAX_DETAILED_MODELS = 12

_MIN_SEARCHED_ROWS = 30


@dataclass(frozen=True)
class ReportOptions:
    """The arguments of `Audit.report`."""

    metric: Metric | None
    segments: Columns
    baseline: str | None
    split: Column | None
    reference: object
    min_rows: int
    where: str | None = None
    """The rows of one group of `by`."""

    @property
    def change_cause(self) -> str:
        """What a larger error outside the reference suggests."""
        is_training = str(self.reference).lower().startswith(("train", "fit"))
        return "a sign of overfitting, or of changed data" if is_training else "a real change"

    @property
    def min_searched_rows(self) -> int:
        """The number of rows that a segment needs to be tested."""
        return max(self.min_rows, _MIN_SEARCHED_ROWS)

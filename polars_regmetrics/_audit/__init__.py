"""`Audit` and `audit`: they build a provider and delegate to `_analysis`."""

from polars_regmetrics._audit.factory import audit, load_state
from polars_regmetrics._audit.methods import Audit, get_input_paths, run_analysis

__all__ = ["Audit", "audit", "get_input_paths", "load_state", "run_analysis"]

"""`Audit` and `audit`: they build a provider and delegate to `_analysis`."""

from polars_regmetrics._audit.factory import audit, load_state
from polars_regmetrics._audit.methods import Audit, get_input_paths, list_model_names, run_analysis

__all__ = ["Audit", "audit", "get_input_paths", "list_model_names", "load_state", "run_analysis"]

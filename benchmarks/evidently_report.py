"""evidently's regression report, as a script: PARQUET_PATH ACTUAL PREDICTED OUTPUT_PATH."""

import sys

import pandas as pd
from evidently import DataDefinition, Dataset, Regression, Report
from evidently.presets import RegressionPreset

input_path, actual, predicted, output_path = sys.argv[1:]
frame = pd.read_parquet(input_path, columns=[actual, predicted]).dropna()
definition = DataDefinition(regression=[Regression(target=actual, prediction=predicted)])
Report([RegressionPreset()]).run(Dataset.from_pandas(frame, definition)).save_html(output_path)

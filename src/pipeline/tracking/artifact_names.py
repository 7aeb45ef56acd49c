"""The names of a training run's artifacts that more than one module uses."""

CONFIG_FILE = "config.toml"
RESULT_FILE = "outcome.json"
PREDICTIONS_FILE = "test_predictions.parquet"
SCORING_FILE = "test_scoring.parquet"

"""The stored history of a table's time series, and the features and forecasts that are computed from it."""

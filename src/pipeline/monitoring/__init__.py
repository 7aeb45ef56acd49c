"""Data drift and performance monitoring of a registered model."""

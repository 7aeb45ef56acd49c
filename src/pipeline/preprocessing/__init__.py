"""Outlier filters, target transforms and the feature pipeline."""

"""Metric definitions and their sampling uncertainty."""

"""Held-out evaluation, interval calibration, segment metrics and the final refit."""

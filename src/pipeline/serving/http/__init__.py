"""The HTTP application of `pipeline serve` and of an export's `serve.py`."""

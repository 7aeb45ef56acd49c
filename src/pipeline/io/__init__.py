"""Readers of data sources and writers of scored rows. `sources.py` describes how to add a source."""

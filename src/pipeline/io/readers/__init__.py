"""Readers for each kind of source."""

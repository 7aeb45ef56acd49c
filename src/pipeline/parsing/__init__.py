"""Parsers from cells to numbers, dates and categories."""

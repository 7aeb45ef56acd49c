"""Fitted transformers of derived features. They need only NumPy and SciPy."""

"""Inference: the fitted model, its transformers and predictors, and their serialization."""

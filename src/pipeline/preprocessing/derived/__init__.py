"""Fitting of derived features: numbers computed from the base features, kept where cross-validation shows a gain.

Each kind has a `FeatureSpec` here, which records what was chosen and fits on any training set. The fitted
`FeatureTransformer` is in `model.derived`, and needs only numpy and scipy.
"""

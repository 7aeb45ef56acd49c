"""Column types and roles, row identity, the split and the training set."""

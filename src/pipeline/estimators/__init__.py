"""The model families, one per module. `base.Family` is their protocol."""

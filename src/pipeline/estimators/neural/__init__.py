"""The torch family. A pack is a group of networks that are trained in the same batched operations."""

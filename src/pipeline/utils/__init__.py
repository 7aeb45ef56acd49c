"""Infrastructure that is independent of tables and models."""

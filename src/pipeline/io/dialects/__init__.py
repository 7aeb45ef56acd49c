"""The session options, type mappings and locking of each supported database."""

"""Batch scoring and the HTTP application. With the packages below it, this is all that an export holds."""

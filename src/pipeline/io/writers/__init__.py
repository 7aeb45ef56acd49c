"""Writers of scored rows."""

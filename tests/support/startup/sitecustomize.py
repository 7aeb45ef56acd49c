"""Start-up of every Python process that the tests start: conftest.py adds this directory to PYTHONPATH."""

import atexit
import gc

# The libraries create millions of long-lived objects at import, which the default threshold scans repeatedly.
gc.set_threshold(50_000)
atexit.register(gc.freeze)  # The collection at exit takes seconds.

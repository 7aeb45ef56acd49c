"""Parallel execution on one machine: nested batches of single-threaded jobs, in forked worker processes."""

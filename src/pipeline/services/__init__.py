"""The servers that commands start on loopback, and the scheduler of `pipeline up`."""

"""The gate, and the validation of data against the champion."""

"""`pipeline export`: a directory that scores one model without the training libraries."""

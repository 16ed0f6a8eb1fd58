"""`Stream`: batches with no index, packed one window of samples at a time."""

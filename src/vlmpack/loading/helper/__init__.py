"""A second process that makes batches, so that they do not take the training loop's GIL."""

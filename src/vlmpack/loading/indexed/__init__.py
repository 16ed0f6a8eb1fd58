"""`Loader`: batches from a measured dataset, whose whole epoch is planned."""

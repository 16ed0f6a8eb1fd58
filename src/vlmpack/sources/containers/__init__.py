"""File formats and Python objects that hold records, each as a `Shard`."""

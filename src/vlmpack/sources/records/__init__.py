"""One record, in any known layout, to a `Sample`."""

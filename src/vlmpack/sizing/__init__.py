"""Before a run: what it will cost, and what fits a device."""

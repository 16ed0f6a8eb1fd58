"""One module for each model family, and their base classes."""

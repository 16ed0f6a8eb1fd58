"""From sample sizes to rows, steps and ranks. Imports no torch and touches no file."""

import lazy_loader

# The names in __init__.pyi are imported on use, so that `--help` reads the options quickly.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

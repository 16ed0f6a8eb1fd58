"""Dense, balanced, exactly-once training batches for vision-language models."""

import ast as _ast
from importlib import import_module as _import_module
from importlib.util import find_spec as _find_spec

# __init__.pyi lists the public names. Each is imported on use, so `import vlmpack` needs no torch.
_HOME_OF = {
    alias.name: line.module
    for line in _ast.parse(__spec__.loader.get_data(f"{__path__[0]}/__init__.pyi")).body
    if isinstance(line, _ast.ImportFrom)
    for alias in line.names
}
_NEEDS = {
    "PackingMixin": "accelerate",
    "Trainer": "accelerate",
    "SFTTrainer": "trl",
    "DPOTrainer": "trl",
}


def __getattr__(name: str) -> object:
    if name == "__all__":
        return __dir__()
    if name == "__version__":
        return _import_module("importlib.metadata").version("vlmpack")
    if name not in _HOME_OF:
        raise AttributeError(f"module 'vlmpack' has no attribute {name!r}")
    return getattr(_import_module(_HOME_OF[name]), name)


def __dir__() -> list[str]:
    """The names that can be imported here: `import *` and `help` fetch every one."""
    return sorted(name for name in _HOME_OF if name not in _NEEDS or _find_spec(_NEEDS[name]))

"""Dense, balanced, exactly-once training batches for vision-language models."""

from importlib import import_module as _import_module
from importlib.util import find_spec as _find_spec

import lazy_loader as _lazy_loader

# __init__.pyi lists the public names. Each is imported on use, so `import vlmpack` needs no torch.
_import_name, _, _NAMES = _lazy_loader.attach_stub(__name__, __file__)
_NEEDS = {
    "PackingMixin": "accelerate",
    "Trainer": "accelerate",
    "SFTTrainer": "trl",
    "DPOTrainer": "trl",
    "GRPOTrainer": "trl",
    "RLOOTrainer": "trl",
}


def __getattr__(name: str) -> object:
    if name == "__all__":
        return __dir__()
    if name == "__version__":
        return _import_module("importlib.metadata").version("vlmpack")
    return _import_name(name)


def __dir__() -> list[str]:
    """The names that can be imported here: `import *` and `help` fetch every one."""
    return [name for name in _NAMES if name not in _NEEDS or _find_spec(_NEEDS[name])]

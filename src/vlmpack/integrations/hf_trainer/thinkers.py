"""TRL would load a whole Omni model from its name, and only its thinker can be trained."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any
from unittest.mock import patch

from transformers import AutoConfig

from vlmpack.models.pretrained import HUB_KEYS, auto_class

_LOADER = "create_model_from_path"  # by which TRL's trainers load a model and its reference


@contextmanager
def loading_thinkers(trainer: object) -> Iterator[None]:
    """Around the constructor of a trainer's base class."""
    with ExitStack() as stack:
        for name in {base.__module__ for base in type(trainer).__mro__}:
            if name.startswith("trl.") and (theirs := vars(sys.modules[name]).get(_LOADER)):
                stack.enter_context(
                    patch.object(sys.modules[name], _LOADER, partial(_load, theirs))
                )
        yield


def _load(theirs: Callable[..., Any], name: str, **how: Any) -> Any:
    hub = {"trust_remote_code": False} | {key: how[key] for key in how.keys() & HUB_KEYS}
    config = None
    with suppress(OSError, ValueError):  # which TRL reports, if it cannot load it either
        config = AutoConfig.from_pretrained(name, **hub)
    if not hasattr(config, "thinker_config"):
        return theirs(name, **how)
    return auto_class(config).from_pretrained(name, **{"dtype": "float32"} | how)

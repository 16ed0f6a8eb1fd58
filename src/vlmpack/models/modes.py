"""Put a model in train or eval mode for a while."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn


@contextmanager
def in_mode(model: nn.Module, *, training: bool) -> Iterator[None]:
    """Each module's own mode is put back afterwards."""
    modes = {module: module.training for module in model.modules()}
    try:
        model.train(training)
        yield
    finally:
        # By `train` and not by the flag: transformers chooses a model's kernels there.
        for module, mode in modes.items():
            if module.training != mode:
                module.train(mode)

"""How many optimizer steps a run has, when epochs differ in length and runs are resumed."""

import math

from vlmpack.errors import SettingsError
from vlmpack.loading.indexed.loader import Loader


def count_steps(loader: Loader, epochs: float) -> int:
    """Count a run's optimizer steps, for a learning-rate schedule.

    `epochs * len(loader)` is not that count for a mixture, whose epochs can differ in length, nor
    with `samples_per_step`.

    Args:
        loader: A `Loader`. A stream has no length.
        epochs: How many, from the first.

    Returns:
        The steps in those epochs.

    Raises:
        SettingsError: The arguments cannot be counted.
    """
    if not 0 <= epochs < math.inf:
        raise SettingsError(f"epochs must be 0 or more, not {epochs!r}.")
    return _steps_between(loader, 0, epochs)


def steps_left(loader: Loader, epochs: float) -> int:
    """Steps from where the next pass starts to the end of `epochs` epochs."""
    start = loader.next_pass()
    done = start.steps_begun
    length = done + (start.steps or 0) - bool(start.first_turn)
    in_this_epoch = max(_part_of(length, epochs - loader.epoch) - done, 0)
    return in_this_epoch + _steps_between(loader, loader.epoch + 1, epochs)


def _steps_between(loader: Loader, first: int, epochs: float) -> int:
    return sum(
        _part_of(loader.schedule.steps(epoch), epochs - epoch)
        for epoch in range(first, math.ceil(epochs))
    )


def _part_of(steps: int, fraction: float) -> int:
    # Rounding first keeps 1.1 - 1 of ten steps from being two.
    return math.ceil(round(steps * min(fraction, 1), 6))

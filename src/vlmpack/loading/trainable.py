"""Refuse to train on prompts with no answers, or on boxes that a transform would misplace."""

from collections.abc import Iterable
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from vlmpack.errors import SettingsError
from vlmpack.loading.options import Transform
from vlmpack.sources import ReadOptions

_CELLS, _CELL_PIXELS = 16, 14
_GREYS = np.array([40, 110], np.uint8)  # dark enough to pass through solarising
_DRAWS = 64
_LEAST_AGREEMENT = 0.75
_FLAT = 8  # grey levels


def check_has_answers(sources: Iterable[ReadOptions]) -> None:
    if any(options.prompts_only for options in sources):
        raise SettingsError(
            "This data was read as prompts with no answers, which only generate and PromptLoader "
            "take. If it has answers, name their field with columns={'answer': ...}."
        )


def check_keeps_boxes(transform: Transform) -> None:
    """Try the transform on a random pattern, whose edges must stay where they are.

    Raises:
        SettingsError: Some draw flips, turns, shifts or crops the image.
    """
    cells = np.random.default_rng(0).choice(_GREYS, (_CELLS, _CELLS))
    image = Image.fromarray(cells.repeat(_CELL_PIXELS, 0).repeat(_CELL_PIXELS, 1)).convert("RGB")
    before = _edges(cells)
    for draw in range(_DRAWS):
        after = before
        with suppress(Exception):  # it may take only the data's own sizes, and fails again there
            changed = transform(image.copy(), np.random.default_rng(draw)).convert("L")
            after = _edges(np.asarray(changed.resize((_CELLS, _CELLS), Image.Resampling.BOX)))
        # Erasing leaves no edges, and inverting turns them all round.
        agreement = (before * after)[before * after != 0]
        if len(agreement) > _CELLS and abs(agreement.mean()) < _LEAST_AGREEMENT:
            raise SettingsError(
                "transform flips, turns, shifts or crops images, and some answers have boxes or "
                "points, which would then point elsewhere. Give it only steps that change colours "
                "or resize the whole image."
            )


def _edges(cells: NDArray[np.uint8]) -> NDArray[np.int64]:
    """For each two neighbouring cells, 1, -1 or 0: whether the second is lighter or darker."""
    levels = cells.astype(np.int64)
    steps = np.concatenate([np.diff(levels, axis=axis).ravel() for axis in (0, 1)])
    return np.asarray(np.sign(steps) * (np.abs(steps) > _FLAT), np.int64)

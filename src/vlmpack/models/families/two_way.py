"""Token types for the models that attend both ways within an image or a prompt."""

from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vlmpack.compat import two_way_allows_flash_attention
from vlmpack.models.attention.flash import TWO_WAY
from vlmpack.models.row_tensors import RowArrays


def typed_arguments(
    rows: RowArrays, name: str, types: NDArray[np.bool_ | np.uint8]
) -> dict[str, Any]:
    """The token types under `name`, with positions that lead each mask to a sample's own.

    In a packed row, transformers reads the types by index for some masks but by position for
    others, where a sample that restarts at 0 would get the types of the row's first. So each
    sample starts at the first position where the row's types equal its own. If there is none, its
    types are appended past the row's end. Rotary attention sees only differences of position, so
    nothing else changes. A tree's masks are all read by index.
    """
    if rows.has_forks:
        return {name: types.astype(np.int64)}
    positions = rows.position_ids.copy()
    tables = []
    for row, edges in enumerate(rows.boundaries):
        table = types[row].tobytes()
        continuing = -1  # starting here would join this sample to the one before
        for start, end in pairwise(edges):
            own = table[start:end]
            first = table.find(own)
            if first == continuing:
                first = table.find(own, first + 1)
            if first < 0:
                first, table = len(table) + 1, table + b"\0" + own
            positions[row, start:end] += first
            continuing = first + len(own)
        tables.append(table)
    width = max(map(len, tables))
    stacked = np.stack([np.frombuffer(table.ljust(width, b"\0"), np.uint8) for table in tables])
    arguments = {name: stacked.astype(np.int64), "position_ids": positions}
    is_unguarded = two_way_allows_flash_attention() and types.any()
    return arguments | {TWO_WAY: True} if is_unguarded else arguments

"""Cut Parquet files into spans of row groups, which are assigned and shuffled like shards.

Data is often stored sorted. A window then holds distant parts of a file, and each rank gets some
of every part.
"""

from collections.abc import Sequence
from typing import NamedTuple

_MOST_CUTS = 1024  # over all files, as each span reads its file's footer
_LEAST_ROWS = 64
_ENOUGH_FOR_A_RANK = 128


class RowGroupSpan(NamedTuple):
    """Some row groups of one file, and the numbers of their rows in it."""

    file: int
    groups: range
    rows: range


def cut(files: Sequence[Sequence[int]]) -> list[RowGroupSpan]:
    """Spans that cover the files in order, given the rows of each file's row groups."""
    least = max(sum(map(sum, files)) // _MOST_CUTS, _LEAST_ROWS)
    spans = []
    for file, groups in enumerate(files):
        first_group = first_row = row = 0
        total = sum(groups)
        for group, rows in enumerate(groups, 1):
            row += rows
            if min(row - first_row, total - row) >= least:
                spans.append(RowGroupSpan(file, range(first_group, group), range(first_row, row)))
                first_group, first_row = group, row
        spans.append(RowGroupSpan(file, range(first_group, len(groups)), range(first_row, total)))
    return spans


def is_worth_cutting(files: int, spans: int, world_size: int) -> bool:
    """With few spans, sharing the files by position balances the ranks better."""
    return files >= world_size or spans >= _ENOUGH_FOR_A_RANK * world_size

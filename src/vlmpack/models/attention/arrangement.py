"""Move the tokens of packed rows into the calls of a layer that takes one sequence at a time."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from vlmpack.models.attention import row_kernels
from vlmpack.packed_rows import Branch, PackedRows, on_device

Groups = list[list[Branch]]  # the branches of each call


class Arrangement:
    """Where each branch's path goes among the inputs of the calls, and how its outputs come back.

    A call's paths lie side by side, padded with zeros, or end to end if they are `joined`.
    """

    def __init__(
        self, rows: PackedRows, groups: Groups, device: torch.device, *, joined: bool = False
    ) -> None:
        width, zeros = rows.shape[1], rows.depths.size
        parts, start, back = [], 0, np.empty(zeros, np.int64)
        self._shapes: list[tuple[int, int]] = []
        for group in groups:
            longest, first = max(map(_length, group)), start
            for each in group:
                own, path = each.row * width, each.path
                size = len(path) if joined else longest
                parts += [own + path, np.full(size - len(path), zeros)]
                places = np.arange(len(each.past), len(path))
                back[own + each.start : own + each.end] = start + places
                start += size
            self._shapes.append((1, start - first) if joined else (len(group), longest))
        taken = np.concatenate(parts)
        self._is_padded = bool(taken.max() == zeros)
        self._is_in_order = np.array_equal(taken, np.arange(zeros))
        self._taken, self._back = on_device(taken, device), on_device(back, device)

    def inputs(self, tokens: Tensor) -> list[Tensor]:
        """For each call, from a vector for each token of the rows laid end to end."""
        if self._is_padded:
            tokens = torch.nn.functional.pad(tokens, (0, 0, 0, 1))
        if not self._is_in_order:
            tokens = tokens.index_select(0, self._taken)
        pieces = tokens.split([rows * length for rows, length in self._shapes])
        return [each.view(*shape, -1) for each, shape in zip(pieces, self._shapes, strict=True)]

    def restored(self, outputs: Sequence[Tensor]) -> Tensor:
        tokens = torch.cat([each.flatten(0, 1) for each in outputs])
        return tokens if self._is_in_order else tokens.index_select(0, self._back)


def by_length(branches: Sequence[Branch], device: torch.device) -> Groups:
    """A CPU pays for padding, and a GPU for each call. There, padding at most doubles the work."""
    if device.type not in row_kernels.DEVICES:
        return [[each] for each in branches]
    groups: Groups = []
    for each in sorted(branches, key=_length, reverse=True):
        if groups and 2 * _length(each) >= _length(groups[-1][0]):
            groups[-1].append(each)
        else:
            groups.append([each])
    return groups


def _length(branch: Branch) -> int:
    return len(branch.past) + branch.end - branch.start

"""The one value that describes a batch's rows: their samples, their trees and their scored tokens.

It is made on the host when a batch is collated, so that no device is ever waited for to learn it.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

PACKED_ROWS = "packed_rows"  # the model argument that holds it

Places = NDArray[np.int64]


class Branch(NamedTuple):
    """The tokens `start:end` of a row, which follow the tokens at the places in `past`."""

    row: int
    start: int
    end: int
    past: Places

    @property
    def path(self) -> Places:
        """Where in the row its whole sequence lies."""
        return np.concatenate([self.past, np.arange(self.start, self.end)])


class Role(NamedTuple):
    """Whose a branch is. `sample` counts through the batch's `sample_ids`."""

    sample: int
    is_rejected: bool = False


class Scored(NamedTuple):
    """A value for each scored token of each sequence. Places count through all rows.

    `places` hold the tokens, and the logits at `before` predict them. A token that several
    sequences share is listed once for each.
    """

    places: Places
    before: Places
    weights: NDArray[np.float32]
    samples: Places
    is_rejected: NDArray[np.bool_]


class PackedRows:
    """A tree lies in its row depth first, and a plain sample is a tree of one branch.

    `depths` gives each token's place in its own sequence. `roles` has an entry for each branch of
    a sample; padding and dummy media come after those in their row, and have none.

    It is no dataclass, as FSDP would copy one for every layer.
    """

    input_ids: Places | None = None  # by which a prepared model knows them without this value
    targets: Places | None = None  # the tokens, where the model is given others in their place

    def __init__(
        self,
        depths: Places,
        roles: Sequence[Sequence[Role]] = (),
        scored: NDArray[np.bool_] | None = None,
        weights: NDArray[np.float32] | None = None,
    ) -> None:
        self.depths, self.shape = depths, depths.shape
        self.branches = _branches(depths)
        self.has_forks = any(len(branch.past) for branch in self.branches)
        self.has_rejected = any(role.is_rejected for row in roles for role in row)
        self.has_roles = bool(roles)
        has_several = (
            any(len(row) > 1 for row in roles) if roles else len(self.branches) > len(depths)
        )
        self.is_packed = self.has_forks or has_several
        self._roles, self._scored, self._weights = roles, scored, weights
        self._own: NDArray[np.bool_] | None = None

    @classmethod
    def of_restarts(cls, positions: NDArray[Any]) -> "PackedRows":
        """For rows that vlmpack did not collate: a sample starts at each break in the counting."""
        places = np.arange(positions.shape[1])
        is_start = np.diff(positions, prepend=positions[:, :1]) != 1
        return cls(places - np.maximum.accumulate(places * is_start, axis=1))

    @cached_property
    def sequences(self) -> list[tuple[Role, Places]]:
        """Each branch of a sample, with the places of all its tokens."""
        roles = [iter(row) for row in self._roles]
        found = ((next(roles[each.row], None), each) for each in self.branches if roles)
        return [(role, each.row * self.shape[1] + each.path) for role, each in found if role]

    @cached_property
    def scored(self) -> Scored:
        assert self._scored is not None and self._weights is not None
        roles, paths = ([each[at] for each in self.sequences] for at in (0, 1))
        tokens = np.concatenate([np.empty(0, np.int64), *paths])
        is_scored = self._scored.ravel()[tokens] if self._own is None else self._own
        at = np.flatnonzero(is_scored)  # no sequence's first token is scored
        owners = np.searchsorted(np.cumsum([len(path) for path in paths]), at, "right")
        samples, is_rejected = np.array(roles, np.int64).reshape(-1, 2)[owners].T
        weights = self._weights.ravel()[tokens[at]]
        return Scored(tokens[at], tokens[at - 1], weights, samples, is_rejected.astype(np.bool_))

    def score(self, masks: Sequence[NDArray[np.bool_]]) -> None:
        """Say what each of the `sequences` scores, where those that share a token may differ."""
        self._own = np.concatenate([np.empty(0, np.bool_), *masks])
        self._weights = np.ones(self.shape, np.float32)
        for name in ("scored", "distinct_scored"):
            vars(self).pop(name, None)

    @cached_property
    def distinct_scored(self) -> tuple[Places, Places, Places]:
        """`places` and `before` with a shared token listed once, and which each of `scored` is."""
        places, first, copies = np.unique(self.scored.places, True, True)
        return places, self.scored.before[first], copies

    @property
    def predicting_columns(self) -> Places:
        """Where some row predicts a scored token. Never none, so that a loss has a gradient."""
        columns = np.unique(self.scored.before % self.shape[1])
        return columns if len(columns) else np.zeros(1, np.int64)

    # With these three, batches compare by value, with == and with `torch.testing.assert_close`.

    def __len__(self) -> int:
        return len(self.depths)

    def __getitem__(self, row: int) -> Any:
        return self.depths[row].tolist()

    def __eq__(self, other: object) -> bool:
        is_alike = isinstance(other, PackedRows) and self._roles == other._roles
        return is_alike and np.array_equal(self.depths, getattr(other, "depths", ()))

    def __repr__(self) -> str:
        return f"PackedRows({len(self.sequences)} sequences in {self.shape[0]} x {self.shape[1]})"


def on_device(values: NDArray[Any], device: torch.device | str) -> torch.Tensor:
    """From pinned memory, since any other copy waits for all that a GPU has queued."""
    tensor = torch.from_numpy(np.ascontiguousarray(values))
    if torch.device(device).type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def _branches(depths: Places) -> list[Branch]:
    found: list[Branch] = []
    is_start = (np.diff(depths, prepend=-1) != 1) | (depths == 0)
    for row, own in enumerate(depths):
        starts = np.flatnonzero(is_start[row]).tolist()
        no_past = np.empty(0, np.int64)
        for start, end in zip(starts, [*starts[1:], len(own)], strict=True):
            past = found[-1].path[: own[start]] if own[start] else no_past
            found.append(Branch(row, start, end, past))
    return found

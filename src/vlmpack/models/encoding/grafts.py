"""The tree of a long conversation's branches, in time and memory that grow with its own size."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vlmpack.models.encoding.encoded import BY_RUN, Encoded
from vlmpack.models.encoding.image_layout import totals_of
from vlmpack.models.encoding.prefixes import MediaSpan, common_length, shareable_runs


class Shoot(NamedTuple):
    """A branch's tokens, and its media with their numbers in the sample. See `TurnBranch.joint`."""

    encoded: Encoded
    spans: Sequence[MediaSpan]
    media: Sequence[int]
    joint: tuple[int, int]


def grafted(shoots: Sequence[Shoot], joint_id: int) -> Encoded:
    """Each shoot leaves the last, the trunk, where they differ or either has its first label."""
    *others, trunk = shoots
    joints = np.flatnonzero(trunk.encoded.ids == joint_id)
    most = shareable_runs(trunk.encoded, trunk.spans)
    forks = []
    for number, (own, spans, _, (here, there)) in enumerate(others):
        start = int(np.flatnonzero(own.ids == joint_id)[here - 1]) if here else 0
        shift = (int(joints[there - 1]) if there else 0) - start
        end = min(shareable_runs(own, spans), most - shift)
        alike = common_length(own.ids[start:end], trunk.encoded.ids[start + shift : end + shift])
        start = shareable_runs(own, spans, start + alike)
        forks.append((start + shift, start, number))

    # Depth first: a stretch of the trunk, the shoots that leave there, and then the next stretch.
    pieces: list[tuple[Shoot, int, int, int]] = []  # with the runs taken, and the parent
    reached, parent, leaves = 0, -1, []
    for fork, start, number in (*sorted(forks), (len(trunk.encoded.ids), 0, len(others))):
        if fork > reached:
            pieces.append((trunk, reached, fork, parent))
            reached, parent = fork, len(pieces) - 1
        if number < len(others):
            pieces.append((others[number], start, len(others[number].encoded.ids), parent))
        leaves.append((0, number))

    segments, order, layouts, tokens = [], list[int](), [], 0
    for shoot, start, end, parent in pieces:
        segments.append((tokens, parent))
        tokens += int(shoot.encoded.repeats[start:end].sum())
        first, last = (bisect_left(shoot.spans, at, key=lambda s: s.start) for at in (start, end))
        order += shoot.media[first:last]
        layouts += [span.layout for span in shoot.spans[first:last]]
    arrays = {
        name: np.concatenate([getattr(each.encoded, name)[a:b] for each, a, b, _ in pieces])
        for name in BY_RUN
    }
    return Encoded(
        **arrays,  # type: ignore[arg-type]
        **totals_of(layouts),
        forks=tuple(segments[1:]),
        leaves=tuple(leaves),
        media_order=tuple(order),
    )

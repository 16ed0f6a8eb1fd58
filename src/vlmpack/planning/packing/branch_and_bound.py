"""Branch and bound, which settles problems of a few dozen samples."""

import numpy as np

from vlmpack.planning.packing.kind_packing import KindPacking
from vlmpack.planning.packing.kinds import IMAGES, WHOLE, Kinds
from vlmpack.planning.rows import Rows

MOST_SAMPLES = 40
_NODES = 30_000


def search_exactly(kinds: Kinds, best: KindPacking, bound: int) -> tuple[KindPacking, int]:
    """The best layout and bound after a counted search. They meet if it ran to its end."""
    max_tokens, max_images, max_image_tokens, dummy = kinds.limits.tolist()
    # Images go first, so that text knows whether its row must keep room for the dummy image.
    waits = (kinds.size[:, IMAGES] == 0) & (dummy > 0)
    order = np.lexsort((-(kinds.size * WHOLE // kinds.limits[:3]).max(axis=1), waits))
    samples = np.repeat(order, kinds.count[order]).tolist()
    size = kinds.size.tolist()
    row_of = [0] * len(samples)
    loads: list[tuple[int, int, int]] = []
    nodes, most = _NODES, best.rows - 1

    def place(at: int) -> None:
        nonlocal best, most, nodes
        if at == len(samples):
            rows: list[list[int]] = [[] for _ in loads]
            for kind, row in zip(samples, row_of, strict=True):
                rows[row].append(kind)
            best, most = KindPacking.once(Rows.of(rows)), len(rows) - 1
            return
        nodes -= 1
        a, b, c = size[samples[at]]
        first = row_of[at - 1] if at and samples[at] == samples[at - 1] else 0
        tried = set()
        for row in range(first, len(loads) + 1):
            opens = row == len(loads)
            if nodes <= 0 or most < bound or len(loads) + opens > most:
                return
            if opens:
                loads.append((0, 0, 0))
            before = loads[row]
            tokens, images, image_tokens = after = before[0] + a, before[1] + b, before[2] + c
            room = max_tokens - (0 if images else dummy)
            within = tokens <= room and images <= max_images and image_tokens <= max_image_tokens
            if within and before not in tried:
                tried.add(before)
                loads[row], row_of[at] = after, row
                place(at + 1)
                loads[row] = before
            if opens:
                loads.pop()

    place(0)
    return best, best.rows if nodes > 0 else bound

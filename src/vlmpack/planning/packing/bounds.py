"""Lower bounds on the number of rows, and branch and bound for very small problems.

Both work in integers on the true sizes, so their bounds are exact.
"""

import numpy as np

from vlmpack.planning.jit import offsets_of
from vlmpack.planning.packing.kinds import DUMMY, IMAGES, WHOLE, KindPacking, Kinds
from vlmpack.planning.rows import Rows

MOST_SAMPLES = 40
_MAX_NODES = 30_000


def counting_bound(kinds: Kinds) -> int:
    """The best of the classic bounds for one budget, which need no solver."""
    bound = kinds.least_rows()
    for size, limit in zip(kinds.size.T, kinds.limits[:DUMMY].tolist(), strict=True):
        if int(size @ kinds.count) <= limit:
            continue
        for parts in range(1, 21):  # Fekete and Schepers' dual feasible functions.
            whole, rest = np.divmod(size * (parts + 1), limit)
            price = np.where(rest == 0, whole * parts, whole * (parts + 1))
            bound = max(bound, -(-int(price @ kinds.count) // (parts * (parts + 1))))
        # Martello and Toth's L2: ignore samples under a threshold, and count a whole row for
        # each sample that leaves less room than the threshold.
        order = np.argsort(size, kind="stable")
        size, count = size[order], kinds.count[order]
        volume, samples = offsets_of(size * count), offsets_of(count)
        least = np.append(size[2 * size <= limit], (limit + 1) // 2)
        low, high = np.searchsorted(size, least), np.searchsorted(size, limit - least, "right")
        rows = samples[-1] - samples[high] - (volume[low] - volume[high]) // limit
        bound = max(bound, int(rows.max()))
    return bound


def search_exactly(kinds: Kinds, best: KindPacking, bound: int) -> tuple[KindPacking, int]:
    """Branch and bound with a node limit: the best packing found, and a lower bound.

    If the search finishes within the limit, the bound equals the packing's rows.
    """
    max_tokens, max_images, max_image_tokens, dummy = kinds.limits.tolist()
    # Images go first, so that text knows whether its row must keep room for the dummy image.
    goes_last = (kinds.size[:, IMAGES] == 0) & (dummy > 0)
    order = np.lexsort((-(kinds.size * WHOLE // kinds.limits[:3]).max(axis=1), goes_last))
    samples = np.repeat(order, kinds.count[order]).tolist()
    size = kinds.size.tolist()
    row_of = [0] * len(samples)
    loads: list[tuple[int, int, int]] = []
    nodes, most = _MAX_NODES, best.rows - 1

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

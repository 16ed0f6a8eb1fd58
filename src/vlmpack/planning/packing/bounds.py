"""Lower bounds on the rows, proved in integers on the true sizes.

Each gives every sample a price, such that no row can be worth more than some amount. All the
samples' prices over that amount is a bound.
"""

import numpy as np

from vlmpack.planning.jit import offsets_of
from vlmpack.planning.packing.kinds import DUMMY, Kinds


def counting_bound(kinds: Kinds) -> int:
    """The best of the classic bounds for one budget, which need no solver."""
    bound = kinds.least_rows()
    for size, limit in zip(kinds.size.T, kinds.limits[:DUMMY].tolist(), strict=True):
        if int(size @ kinds.count) <= limit:
            continue
        for parts in range(1, 21):  # Fekete and Schepers: round to whole parts of a row.
            whole, rest = np.divmod(size * (parts + 1), limit)
            price = np.where(rest == 0, whole * parts, whole * (parts + 1))
            bound = max(bound, -(-int(price @ kinds.count) // (parts * (parts + 1))))
        # Martello and Toth: forget samples under some size, and give those that leave less
        # room than that a whole row.
        order = np.argsort(size, kind="stable")
        size, count = size[order], kinds.count[order]
        volume, samples = offsets_of(size * count), offsets_of(count)
        least = np.append(size[2 * size <= limit], (limit + 1) // 2)
        low, high = np.searchsorted(size, least), np.searchsorted(size, limit - least, "right")
        rows = samples[-1] - samples[high] - (volume[low] - volume[high]) // limit
        bound = max(bound, int(rows.max()))
    return bound

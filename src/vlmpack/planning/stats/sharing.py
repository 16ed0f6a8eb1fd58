"""What sharing prefixes saves."""

from dataclasses import dataclass

import numpy as np

from vlmpack.planning.jit import Ints
from vlmpack.planning.prefix_groups import Groups
from vlmpack.planning.sizes import Sizes


@dataclass(frozen=True, kw_only=True)
class Sharing:
    """An epoch's tokens and images without `share_prefix` and with it, whether or not it is on."""

    is_on: bool
    samples_sharing: int
    groups: int
    """Those of two samples or more."""
    largest_group: int
    tokens_unshared: int
    tokens_shared: int
    images_unshared: int
    images_shared: int

    def __str__(self) -> str:
        if not self.groups:
            return "no samples begin alike, so share_prefix saves nothing"
        savings = [
            f"{1 - shared / unshared:.1%} of the {name} ({shared:,} in place of {unshared:,})"
            for name, shared, unshared in (
                ("tokens", self.tokens_shared, self.tokens_unshared),
                ("images", self.images_shared, self.images_unshared),
            )
            if shared < unshared
        ]
        return (
            f"share_prefix {'saves' if self.is_on else 'would save'} {' and '.join(savings)}, "
            f"with {self.samples_sharing:,} samples in groups of up to {self.largest_group:,}"
        )


def measure_sharing(sizes: Sizes, groups: Groups, *, is_on: bool) -> Sharing:
    counts = groups.members.counts()
    return Sharing(
        is_on=is_on,
        samples_sharing=int(counts[counts > 1].sum()),
        groups=int(np.count_nonzero(counts > 1)),
        largest_group=int(counts.max(initial=0)),
        tokens_unshared=_total(sizes.tokens),
        tokens_shared=_total(groups.sizes.tokens),
        images_unshared=_total(sizes.images),
        images_shared=_total(groups.sizes.images),
    )


def _total(column: Ints | None) -> int:
    return 0 if column is None else int(column.sum(dtype=np.int64))

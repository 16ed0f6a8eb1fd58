"""Samples of equal size as one kind, so that packing costs the same for any number of them."""

from dataclasses import dataclass

import numpy as np

from vlmpack.planning.jit import Ints, helper
from vlmpack.planning.settings import PlanSettings
from vlmpack.planning.sizes import Sizes

TOKENS, IMAGES, IMAGE_TOKENS, DUMMY = range(4)
BUDGETS = ("max_tokens", "max_images", "max_image_tokens")
UNLIMITED = 1 << 40
WHOLE = 1 << 20
"""A full budget, where shares of one are counted in integers."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Kinds:
    """A packing problem.

    `size[kind]` is tokens, images and image tokens, and descends in that order. `limits` holds
    the three budgets and then the tokens that a row with no image keeps free.
    """

    size: Ints
    count: Ints
    limits: Ints

    def __len__(self) -> int:
        return len(self.count)

    @property
    def samples(self) -> int:
        return int(self.count.sum())

    def totals(self) -> Ints:
        """The sum over all samples, for each budget."""
        totals: Ints = self.count @ self.size
        return totals

    def rows_by_budget(self) -> Ints:
        """The rows that each budget would need if samples could be cut."""
        return -(-self.totals() // self.limits[:DUMMY])

    def least_rows(self) -> int:
        """No packing has fewer rows."""
        return max(int(self.rows_by_budget().max()), min(self.samples, 1))

    def image_budget(self) -> int:
        """The tighter of IMAGES and IMAGE_TOKENS."""
        _, images, image_tokens = self.rows_by_budget()
        return IMAGE_TOKENS if image_tokens > 0 and image_tokens >= images else IMAGES

    def with_counts(self, count: Ints) -> "Kinds":
        return Kinds(size=self.size, count=count.astype(np.int64), limits=self.limits)


def classify(sizes: Sizes, settings: PlanSettings, dummy_tokens: int) -> tuple[Kinds, Ints]:
    """The kinds among samples that all fit, and each sample's kind.

    What has no budget does not tell kinds apart.
    """
    images = sizes.images if settings.max_images else None
    if dummy_tokens:
        present = sizes.has_image().view(np.uint8)
        images = present if images is None else np.maximum(images, present)
    columns = (sizes.tokens, images, sizes.image_tokens if settings.max_image_tokens else None)

    kind, kinds = dense_ranks(sizes.tokens)
    for column in columns[1:]:
        if column is not None:
            rank, distinct = dense_ranks(column)
            kind, kinds = dense_ranks(kind.astype(np.int64) * distinct + rank)
    np.subtract(kinds - 1, kind, out=kind)

    size = np.zeros((kinds, 3), np.int64)
    for budget, column in enumerate(columns):
        if column is not None:
            size[kind, budget] = column
    budgets = [getattr(settings, name) or UNLIMITED for name in BUDGETS]
    limits = np.array([*budgets, dummy_tokens], np.int64)
    return Kinds(size=size, count=np.bincount(kind, minlength=kinds), limits=limits), kind


def dense_ranks(values: Ints) -> tuple[Ints, int]:
    """Each value's place (as int32) among the distinct ones, and how many those are."""
    span = int(values.max(initial=0)) + 1
    if span > 4 * len(values) + 65_536:
        distinct, ranks = np.unique(values, return_inverse=True)
        return ranks.astype(np.int32), len(distinct)
    seen = np.zeros(span, bool)
    seen[values] = True
    places = np.cumsum(seen, dtype=np.int32)
    return (places - 1)[values], int(places[-1])


@helper
def fits(tokens: int, images: int, image_tokens: int, limits: Ints) -> bool:
    """Whether a row may hold this much."""
    reserved = limits[DUMMY] if images == 0 else 0
    return bool(
        (tokens + reserved <= limits[TOKENS])
        & (images <= limits[IMAGES])
        & (image_tokens <= limits[IMAGE_TOKENS])
    )

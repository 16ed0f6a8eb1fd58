"""The bin packing problem and its solutions, with samples of equal size grouped as one kind.

Packers work on counts of kinds, so their cost grows with the distinct sizes, not the samples.
"""

from dataclasses import dataclass

import numpy as np

from vlmpack.planning.jit import Flags, Ints, compiled, helper, offsets_of
from vlmpack.planning.rows import Rows, join_rows
from vlmpack.planning.settings import BY_LENGTH, PlanSettings
from vlmpack.planning.sizes import Sizes

TOKENS, IMAGES, IMAGE_TOKENS, DUMMY = range(4)
BUDGETS = ("max_tokens", "max_images", "max_image_tokens")
UNLIMITED = 1 << 40
WHOLE = 1 << 20
"""Fixed-point 100%, for shares of a budget."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Kinds:
    """A bin packing problem: each distinct size, and the `count` of samples that have it.

    `size[kind]` is (tokens, images, image tokens), sorted in descending order. `limits` holds the
    three budgets and then, at `DUMMY`, the tokens that a text-only row reserves for the dummy
    image. So `range(DUMMY)` and `[:DUMMY]` select the three budgets.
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
    """Group samples by size, and return the kinds and each sample's kind.

    No sample may be one that `LeftOut` lists. Columns without a budget are ignored when grouping.
    """
    images = sizes.images if settings.max_images or settings.strategy == BY_LENGTH else None
    if dummy_tokens:
        present = sizes.has_image().view(np.uint8)
        images = present if images is None else np.maximum(images, present)
    image_tokens = sizes.image_tokens if settings.max_image_tokens else None
    tokens, room = sizes.tokens, settings.row_tokens
    alone = [
        column > limit
        for column, limit in (
            (tokens, min(settings.fixed_rope_length or room, room)),
            (images, settings.max_images),
            (image_tokens, settings.max_image_tokens),
        )
        if column is not None and limit and column.max(initial=0) > limit
    ]
    if alone or tokens.max(initial=0) > room - dummy_tokens:
        # A sample that needs a row of its own counts as filling it exactly.
        whole_row = room - dummy_tokens * ~sizes.has_image()
        tokens = np.where(np.any([*alone, tokens > whole_row], axis=0), whole_row, tokens)
        if images is not None and settings.max_images:
            images = np.minimum(images, min(settings.max_images, int(images.max())))
        if image_tokens is not None:
            image_tokens = np.minimum(image_tokens, settings.max_image_tokens or 0)
    columns = (tokens, images, image_tokens)

    kind, kinds = dense_ranks(tokens)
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
    limits = np.array([settings.row_tokens, *budgets[1:], dummy_tokens], np.int64)
    return Kinds(size=size, count=np.bincount(kind, minlength=kinds), limits=limits), kind


def dense_ranks(values: Ints) -> tuple[Ints, int]:
    """Each value's rank (as int32) among the distinct values, and the number of those."""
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


@dataclass(frozen=True, kw_only=True, eq=False)
class KindPacking:
    """A solution: pattern `p` lists the kinds in a row, and is used for `repeats[p]` rows."""

    patterns: Rows
    repeats: Ints

    @classmethod
    def once(cls, patterns: Rows) -> "KindPacking":
        """One row for each pattern."""
        return cls(patterns=patterns, repeats=np.ones(len(patterns), np.int64))

    @property
    def rows(self) -> int:
        return int(self.repeats.sum())

    @classmethod
    def joined(cls, packings: list["KindPacking"]) -> "KindPacking":
        """The rows of all, in order."""
        patterns = join_rows([packing.patterns for packing in packings])
        repeats = np.concatenate([packing.repeats for packing in packings])
        return cls(patterns=patterns, repeats=repeats)

    def __add__(self, other: "KindPacking") -> "KindPacking":
        return KindPacking.joined([self, other])

    def loads(self, kinds: Kinds) -> Ints:
        """What each pattern uses of each budget."""
        return np.stack([self.patterns.totals(column) for column in kinds.size.T], axis=1)

    def fullness(self, kinds: Kinds) -> Ints:
        """Each pattern's share of the budget that it uses most, out of WHOLE."""
        shares: Ints = (self.loads(kinds) * WHOLE // kinds.limits[:DUMMY]).max(axis=1)
        return shares

    def placed(self, kinds: Kinds) -> Ints:
        """How many samples of each kind the rows hold."""
        placed = np.zeros(len(kinds), np.int64)
        np.add.at(placed, self.patterns.members, np.repeat(self.repeats, self.patterns.counts()))
        return placed

    def overfull(self, kinds: Kinds) -> Flags:
        """Whether each pattern is over a budget."""
        loads = self.loads(kinds)
        loads[:, TOKENS] += np.where(loads[:, IMAGES] == 0, kinds.limits[DUMMY], 0)
        return np.asarray((loads > kinds.limits[:DUMMY]).any(axis=1))

    def solves(self, kinds: Kinds) -> bool:
        """Whether every sample has exactly one place, and every row is within the budgets."""
        return not self.overfull(kinds).any() and np.array_equal(self.placed(kinds), kinds.count)

    def first_rows(self, order: Ints, rows: int) -> Ints:
        """How many of each pattern are among the first `rows` rows, with patterns in `order`."""
        taken = np.zeros_like(self.repeats)
        taken[order] = np.diff(np.minimum(np.cumsum(self.repeats[order]), rows), prepend=0)
        return taken

    def without(self, taken: Ints) -> "KindPacking":
        """With `taken[p]` fewer rows of each pattern."""
        left = np.flatnonzero(self.repeats > taken)
        return KindPacking(patterns=self.patterns.take(left), repeats=(self.repeats - taken)[left])

    def expanded(self, taken: Ints) -> Rows:
        """Rows of kinds, with pattern `p` repeated `taken[p]` times."""
        return self.patterns.take(np.repeat(np.arange(len(taken)), taken))

    def fill(self, queue: Ints, starts: Ints) -> Rows:
        """Rows of samples, taking each kind's samples in order from `queue[starts[kind]:]`."""
        offsets = offsets_of(np.repeat(self.patterns.counts(), self.repeats))
        members = np.empty(offsets[-1], np.int32)
        patterns = self.patterns
        _fill(patterns.members, patterns.offsets, self.repeats, queue, starts.copy(), members)
        return Rows(members, offsets)


@compiled
def _fill(
    slots: Ints, offsets: Ints, repeats: Ints, queue: Ints, cursor: Ints, members: Ints
) -> None:
    filled = 0
    for pattern in range(len(repeats)):
        for _ in range(repeats[pattern]):
            for slot in range(offsets[pattern], offsets[pattern + 1]):
                members[filled] = queue[cursor[slots[slot]]]
                cursor[slots[slot]] += 1
                filled += 1

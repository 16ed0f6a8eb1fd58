"""Join the groups that show the same images, so that one pass runs the tower once for each.

An agent's steps make a chain, in which each shares screens with the next. So the groups are put in
breadth-first order from one end, and that order is cut wherever a budget is reached.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vlmpack.planning.jit import Ints, compiled, helper, offsets_of
from vlmpack.planning.packing.kinds import dense_ranks
from vlmpack.planning.prefix_groups import Groups
from vlmpack.planning.rows import Rows
from vlmpack.planning.settings import LARGEST, PlanSettings
from vlmpack.planning.sizes import Sizes

# An image that is in a quarter of a large set, such as an example, is in most rows by chance.
_COMMON_PART, _LEAST_COMMON = 4, 64


class Shown(NamedTuple):
    """For each image of each sample, the sample's position and the image's hash."""

    samples: Ints
    hashes: NDArray[np.uint64]

    @property
    def has_repeats(self) -> bool:
        ordered = np.sort(self.hashes)
        return bool((ordered[1:] == ordered[:-1]).any())


def links(shown: Shown, items: Rows, apart: Ints | None = None) -> Rows:
    """For each image that is in several of the `items`, those items."""
    item_of = np.empty(len(items.members), np.int64)
    item_of[items.members] = items.owners()
    image: Ints = np.unique(shown.hashes, return_inverse=True)[1]
    if apart is not None and len(image):
        image = dense_ranks(image * (int(apart.max()) + 1) + apart[shown.samples])[0]
    image, item = np.divmod(
        np.unique(image.astype(np.int64) * len(items) + item_of[shown.samples]), len(items)
    )
    counts = np.bincount(image)
    is_link = (counts > 1) & (counts <= max(len(items) // _COMMON_PART, _LEAST_COMMON))
    return Rows(item[is_link[image]], offsets_of(counts[is_link]))


def join_subjects(shown: Shown, subjects: Rows, cap: int, apart: Ints | None) -> Rows:
    """Subjects of at most `cap` samples, wherever smaller ones show the same images."""
    joined = _joined(links(shown, subjects, apart), subjects.counts()[:, None], [cap])
    return joined.expanded(subjects)


def join_groups(
    shown: Shown,
    groups: Groups,
    settings: PlanSettings,
    apart: Ints | None = None,
    most_tokens: int | None = None,
) -> Groups:
    """The groups, joined within the budgets. Their sizes still count every sample's images."""
    members, sizes = groups
    absent = np.zeros(len(sizes), np.int64)
    # A sample over `fixed_rope_length` needs a batch of its own.
    is_long = sizes.tokens > (settings.fixed_rope_length or LARGEST)
    budgets: list[tuple[Ints | None, int | None]] = [
        (sizes.tokens, min(settings.row_tokens, LARGEST if most_tokens is None else most_tokens)),
        (sizes.images, settings.max_images),
        (sizes.image_tokens, settings.max_image_tokens),
        (members.counts(), settings.most_in_group),
        (is_long.astype(np.int64), 0),
    ]
    columns = np.stack([absent if column is None else column for column, _ in budgets], axis=1)
    limits = [LARGEST if limit is None else limit for _, limit in budgets]
    joined = _joined(links(shown, members, apart), columns, limits)
    squares = joined.totals(sizes.attended.astype(np.int64) ** 2)
    totals = Sizes(
        tokens=joined.totals(sizes.tokens),
        images=None if sizes.images is None else joined.totals(sizes.images),
        image_tokens=None if sizes.image_tokens is None else joined.totals(sizes.image_tokens),
        attention_tokens=np.sqrt(squares).astype(np.int32),
        source=None if sizes.source is None else sizes.source[joined.firsts()],
        source_names=sizes.source_names,
    )
    return Groups(joined.expanded(members), totals)


def _joined(holders: Rows, sizes: Ints, limits: list[int]) -> Rows:
    """The items of each new group. `sizes` has a column for each of the `limits`."""
    count = len(sizes)
    by_item = np.argsort(holders.members, kind="stable")
    counts = np.bincount(holders.members, minlength=count)
    held = Rows(holders.owners()[by_item], offsets_of(counts))
    graph = (held.members, held.offsets, holders.members, holders.offsets)
    order, starts = np.empty(count, np.int64), np.zeros(count, np.int8)
    marks = np.zeros(count, np.int64), np.zeros(len(holders), np.int64)
    _order(graph, *marks, order)
    columns = np.ascontiguousarray(sizes, np.int64)
    _cut(graph, order, columns, np.array(limits, np.int64), np.full(len(holders), -1), starts)
    return Rows(order, np.append(np.flatnonzero(starts), count))


@compiled
def _order(graph: tuple[Ints, ...], item_marks: Ints, image_marks: Ints, order: Ints) -> None:
    """A second search starts where the first one ended, which is at one end of a chain."""
    done = 0
    for first in range(len(order)):
        if not item_marks[first]:
            end = _search(graph, first, 1, item_marks, image_marks, order, done)
            done = _search(graph, order[end - 1], 2, item_marks, image_marks, order, done)


@helper
def _search(
    graph: tuple[Ints, ...],
    first: int,
    mark: int,
    item_marks: Ints,
    image_marks: Ints,
    order: Ints,
    start: int,
) -> int:
    """Write the items that can be reached from `first` into `order`, and give their end."""
    images, image_offsets, items, item_offsets = graph
    order[start], item_marks[first], end = first, mark, start + 1
    while start < end:
        for image in images[image_offsets[order[start]] : image_offsets[order[start] + 1]]:
            if image_marks[image] != mark:
                image_marks[image] = mark
                for item in items[item_offsets[image] : item_offsets[image + 1]]:
                    if item_marks[item] != mark:
                        order[end], item_marks[item], end = item, mark, end + 1
        start += 1
    return end


@compiled
def _cut(
    graph: tuple[Ints, ...], order: Ints, sizes: Ints, limits: Ints, last_group: Ints, starts: Ints
) -> None:
    """A group takes the next item if that has one of its images, and fits."""
    images, image_offsets = graph[0], graph[1]
    group, totals = 0, np.zeros(len(limits), np.int64)
    for at in range(len(order)):
        own = images[image_offsets[order[at]] : image_offsets[order[at] + 1]]
        joins = False
        for image in own:
            joins |= last_group[image] == group
        for budget in range(len(limits)):
            totals[budget] += sizes[order[at], budget]
            joins &= totals[budget] <= limits[budget]
        if not joins:
            group, starts[at] = group + 1, 1
            for budget in range(len(limits)):
                totals[budget] = sizes[order[at], budget]
        for image in own:
            last_group[image] = group

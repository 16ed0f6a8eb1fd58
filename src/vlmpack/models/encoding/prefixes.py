"""The beginnings that samples can share, and the tree that a group of samples becomes.

No position that predicts a label is shared, so each label is predicted within its own branch and
the loss stays what it was. An image is shared whole or not at all.

The exceptions are rollouts, and samples whose every token is scored, images included, as TRL has
it. A loss over `PackedRows.scored` counts a shared token of those once for each sample.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import xxhash

from vlmpack.models.encoding.encoded import BY_RUN, Encoded, Item
from vlmpack.models.encoding.image_layout import NO_PIXELS, ImageLayout, Picture, totals_of
from vlmpack.planning.jit import offsets_of
from vlmpack.planning.prefix_groups import TOKEN_BITS, Prefixes, packed_size
from vlmpack.sample import IMAGE

_RUNS_BETWEEN_CUTS = 32
_CUTS_AFTER_MEDIA = (0, 1, 4)  # a closing token usually follows, and then a question's first words


class MediaSpan(NamedTuple):
    """The runs `start:end` of a sample, from a media part's first token to its last."""

    start: int
    end: int
    layout: ImageLayout


def common_length(one: np.ndarray, other: np.ndarray) -> int:
    """How many values two arrays begin with alike."""
    length = min(len(one), len(other))
    return int(np.append(one[:length] != other[:length], True).argmax())


def shareable_runs(
    encoded: Encoded,
    spans: Sequence[MediaSpan],
    most: int | None = None,
    *,
    shares_scored: bool = False,
) -> int:
    """A branch keeps at least its last token, so that every sample ends in one of its own."""
    limit = max(int(encoded.scored.argmax()) - 1, 0)
    if shares_scored or (spans and encoded.scored[spans[0].start] and encoded.scored[1:].all()):
        limit = len(encoded.ids) - 1
    if encoded.forks:  # only what all its branches begin with
        has_one_root = min(parent for _, parent in encoded.forks) >= 0
        limit = min(limit, encoded.segment_runs()[1] * has_one_root)
    limit = limit if most is None else min(limit, most)
    return next((start for start, end, _ in spans if start < limit < end), limit)


def cut_points(
    encoded: Encoded,
    spans: Sequence[MediaSpan],
    hashes: Sequence[int],
    *,
    whole_prompt: bool = False,
    most: int | None = None,
) -> list[int]:
    """A sample's words in `Prefixes`. All but the last cut depend only on what precedes them.

    A prompt that attends both ways is shared whole or not at all, which is `whole_prompt`.
    Runs after the first `most` may change from one epoch to the next.
    """
    limit = 0 if whole_prompt and most is not None else shareable_runs(encoded, spans, most)
    cuts = {limit, *range(_RUNS_BETWEEN_CUTS, limit, _RUNS_BETWEEN_CUTS)}
    for start, end, _ in spans:
        cuts.update(end + after for after in _CUTS_AFTER_MEDIA)
        cuts.difference_update(range(start + 1, end))
    ending_at = {span.end: (span.layout, each) for span, each in zip(spans, hashes, strict=False)}
    state, ids = xxhash.xxh3_64(), encoded.ids.astype(np.int32, copy=False).tobytes()
    words: list[int] = []
    repeated = image_tokens = images = 0
    for start, end in pairwise([0, *sorted(cut for cut in cuts if 0 < cut <= limit)]):
        state.update(ids[4 * start : 4 * end])
        if end in ending_at:
            layout, content = ending_at[end]
            runs = layout.runs
            state.update(b"%a" % [content, layout.tiles, runs])
            repeated += sum(runs) - len(runs)
            image_tokens += sum(runs)
            images += layout.tiles
        if (size := packed_size(end + repeated, image_tokens, images)) is None:
            break
        words += state.intdigest(), size
    if whole_prompt and words:
        state.update(ids[4 * limit : 4 * limit + 4])  # which is not shared, but is seen
        return [state.intdigest(), words[-1]]
    return words


def exact_prefixes(
    samples: Sequence[tuple[Item, Sequence[MediaSpan]]], *, whole_prompt: bool
) -> Prefixes:
    """A cut point after every run, for plain samples that share their scored tokens too."""
    numbers: dict[Hashable, int] = {}
    longest = max(len(item.encoded.ids) for item, _ in samples)
    factors = np.random.default_rng(0).integers(2**64, size=longest, dtype=np.uint64) | np.uint64(1)
    found = []
    for item, spans in samples:
        key = _key(item, spans, numbers, whole_prompt, shares_scored=True)
        sizes = item.encoded.repeats[: len(key)].astype(np.uint64)
        is_cut = np.ones(len(key), np.bool_)
        for start, end, layout in spans:
            if end <= len(key):
                is_cut[start : end - 1] = False
                sizes[start] += sum(layout.runs) << TOKEN_BITS | layout.tiles << 2 * TOKEN_BITS
        digests = (2 * key + 1).view(np.uint64) * factors[: len(key)]
        found.append(np.stack([digests.cumsum(), sizes.cumsum()], 1)[is_cut].ravel())
    return Prefixes(offsets_of(np.array(list(map(len, found)))), np.concatenate(found))


def _key(
    item: Item,
    spans: Sequence[MediaSpan],
    numbers: dict[Hashable, int],
    whole_prompt: bool,
    shares_scored: bool,
) -> np.ndarray:
    """A number for each run that it can share. `numbers` keeps those of media and of prompts."""
    encoded = item.encoded
    runs = shareable_runs(encoded, spans, shares_scored=shares_scored)
    key = encoded.ids[:runs].astype(np.int64)
    for (start, _, layout), part in zip(spans, item.media, strict=True):
        media = object() if part.key is None else (part.key, layout)
        key[start : start + 1] = -1 - numbers.setdefault(media, len(numbers))
    if whole_prompt:
        last = min(int(np.append(encoded.scored, True).argmax()) - 1, len(key))
        prompt = key[:last].tobytes(), int(encoded.ids[last])
        key[:1] = numbers.setdefault(prompt, len(numbers))
    return key


def branches_of(item: Item, spans: Sequence[MediaSpan]) -> list[tuple[Item, list[MediaSpan]]]:
    """Each branch of one sample as a plain item, with where its media lie."""
    encoded = item.encoded
    if not encoded.leaves:
        return [(item, list(spans))]
    parents, paths = [-1, *(parent for _, parent in encoded.forks)], list[np.ndarray]()
    for parent, edges in zip(parents, pairwise(encoded.segment_runs()), strict=True):
        paths.append(np.concatenate([*paths[parent : parent + 1], np.arange(*edges)]))
    ends = [path for at, path in enumerate(paths) if at not in parents]
    found = []
    for leaf in sorted(range(len(ends)), key=encoded.leaves.__getitem__):
        runs = ends[leaf]
        own = [at for at, span in enumerate(spans) if span.start in runs]
        moved = [
            MediaSpan(first := int(runs.searchsorted(start)), first + end - start, layout)
            for start, end, layout in (spans[at] for at in own)
        ]
        arrays = {name: getattr(encoded, name)[runs] for name in BY_RUN}
        plain = _encoded(
            arrays, [span.layout for span in moved], rejected=(0,) * (leaf in encoded.rejected)
        )
        found.append((Item(encoded=plain, media=[item.media[at] for at in own]), moved))
    return found


@dataclass(eq=False)
class _Leaf:
    """A branch in a tree. It adds its runs from `start` on, and others fork from it at `forks`."""

    sample: int
    number: int
    item: Item
    spans: Sequence[MediaSpan]
    key: np.ndarray
    start: int = 0
    parent: "_Leaf | None" = None
    forks: tuple[int, ...] = ()


def join_samples(
    samples: Sequence[tuple[int, Sequence[tuple[Item, Sequence[MediaSpan]]]]],
    *,
    whole_prompt: bool = False,
    shares_scored: bool = False,
) -> Iterator[tuple[list[int], Item]]:
    """The trees of these samples' branches, each with its samples' ids in the order of its leaves.

    Media is the same where its key and its layout are. A part with no key is like no other.
    """
    numbers: dict[Hashable, int] = {}
    branches = []
    every = [(i, number, *branch) for i, own in samples for number, branch in enumerate(own)]
    for sample_id, number, item, spans in every:
        key = _key(item, spans, numbers, whole_prompt, shares_scored)
        branches.append(_Leaf(sample_id, number, item, spans, key))
    branches.sort(key=lambda branch: branch.key.tobytes())  # which is a depth-first order

    tree = branches[:1]
    for before, branch in pairwise(branches):
        branch.start = common_length(before.key, branch.key)
        if not branch.start:
            if len(branches) == len(samples):  # else a sample's branches could be parted
                yield _as_item(tree)
                tree = []
            tree.append(branch)
            continue
        parent = before
        while parent.parent is not None and parent.start >= branch.start:
            parent = parent.parent
        branch.parent = parent
        parent.forks = tuple(sorted({*parent.forks, branch.start}))
        tree.append(branch)
    if tree:
        yield _as_item(tree)


def _as_item(tree: Sequence[_Leaf]) -> tuple[list[int], Item]:
    if len(tree) == 1:
        return [tree[0].sample], tree[0].item
    segments: list[tuple[int, int]] = []  # the first token and the parent of each
    segment_ending: dict[tuple[_Leaf | None, int], int] = {(None, 0): -1}
    media: list[Picture] = []
    media_counts: list[int] = []
    layouts: list[ImageLayout] = []
    tokens = 0
    for branch in tree:
        repeats = branch.item.encoded.repeats
        parent = segment_ending[branch.parent, branch.start]
        for start, end in pairwise([branch.start, *branch.forks, len(repeats)]):
            segments.append((tokens, parent))
            parent = segment_ending[branch, end] = len(segments) - 1
            tokens += int(repeats[start:end].sum())
        shared = sum(span.start < branch.start for span in branch.spans)
        media += branch.item.media[shared:]
        layouts += [span.layout for span in branch.spans[shared:]]
        # An image's layout may depend on whether its sample has others. A video does not count.
        if any(span.layout.kind == IMAGE for span in branch.spans[:shared]):
            media_counts[-1] += len(branch.spans) - shared
        elif branch.spans[shared:]:
            media_counts.append(len(branch.spans) - shared)

    arrays = {
        name: np.concatenate([getattr(each.item.encoded, name)[each.start :] for each in tree])
        for name in BY_RUN
    }
    ids = list(dict.fromkeys(each.sample for each in tree))
    leaves = [(ids.index(each.sample), each.number) for each in tree if len(ids) < len(tree)]
    encoded = _encoded(
        arrays,
        layouts,
        forks=tuple(segments[1:]),
        leaves=tuple(leaves),
        rejected=tuple(at for at, each in enumerate(tree) if each.item.encoded.rejected),
        media_counts=tuple(media_counts),
    )
    return ids, Item(encoded=encoded, media=media)


def _encoded(arrays: dict[str, Any], layouts: Sequence[ImageLayout], **more: Any) -> Encoded:
    return Encoded(**arrays, **totals_of(layouts), **more)


def as_one_sample(
    branches: Sequence[tuple[Encoded, Sequence[MediaSpan], Sequence[int]]], *, whole_prompt: bool
) -> Encoded:
    """The tree of a sample's branches, each given with the numbers of its media in the sample."""
    items = []
    for encoded, spans, order in branches:
        parts = zip(spans, order, strict=True)
        media = [Picture(pixels=NO_PIXELS, layout=span.layout, key=at) for span, at in parts]
        items.append((Item(encoded=encoded, media=media), spans))
    ((_, tree),) = join_samples([(0, items)], whole_prompt=whole_prompt)
    order = tuple(part.key or 0 for part in tree.media)
    return replace(tree.encoded, media_order=order)

"""The planner's size for a group is never below that of the tree which the loader makes of it."""

import numpy as np
from hypothesis import given, settings, strategies as st

from vlmpack.models.encoding.encoded import Encoded, Item
from vlmpack.models.encoding.image_layout import ImageLayout, Picture
from vlmpack.models.encoding.prefixes import MediaSpan, cut_points, join_samples
from vlmpack.planning import PlanSettings, Sizes
from vlmpack.planning.prefix_groups import Prefixes, find_groups

LAYOUT = ImageLayout(parts=(8,))
PICTURES = [Picture(pixels=None, layout=LAYOUT, key=key) for key in range(3)]
# A prompt is made of a few pictures and stretches of text, so that many begin alike.
parts = st.one_of(st.integers(0, 2), st.sampled_from([(1,), (2, 2), (3,) * 40, (3,) * 70]))
prompts = st.lists(st.lists(parts, min_size=1, max_size=4), min_size=1, max_size=25)


def sample(prompt):
    ids, spans, hashes = [7], [], []
    for part in prompt:
        if isinstance(part, int):
            spans.append(MediaSpan(len(ids), len(ids) + 1, LAYOUT))
            hashes.append(part)
        ids += [0] if isinstance(part, int) else part
    ids = np.array([*ids, 8, 9, 9], np.int32)
    encoded = Encoded(
        ids=ids,
        repeats=np.where(ids == 0, 8, 1).astype(np.int32),
        scored=ids == 9,
        weights=(ids == 9).astype(np.float32),
        images=len(spans),
        image_tokens=8 * len(spans),
    )
    item = Item(encoded=encoded, media=[PICTURES[each] for each in hashes])
    return item, spans, cut_points(encoded, spans, hashes)


def grouped(prompts, **budgets):
    items, spans, words = zip(*map(sample, prompts), strict=True)
    columns = {
        name: np.array([getattr(item.encoded, name) for item in items])
        for name in ("tokens", "images", "image_tokens")
    }
    found = find_groups(
        Prefixes.of(words), np.arange(len(items)), Sizes(**columns), PlanSettings(**budgets)
    )
    trees = [list(join_samples([(i, [(items[i], spans[i])]) for i in group])) for group in found[0]]
    return found, trees


@settings(derandomize=True, deadline=None, max_examples=150)
@given(prompts, st.integers(290, 600), st.integers(4, 8), st.sampled_from([True, 2, 5]))
def test_groups_hold_each_sample_once_and_their_trees_fit(prompts, max_tokens, max_images, cap):
    (members, sizes), trees = grouped(
        prompts, max_tokens=max_tokens, max_images=max_images, share_prefix=cap
    )
    assert sorted(members.members) == list(range(len(prompts)))
    assert cap is True or members.counts().max() <= cap
    for at, ((ids, item),) in enumerate(trees):
        assert sorted(ids) == sorted(members[at])
        assert item.encoded.tokens <= sizes.tokens[at] <= max_tokens
        assert item.encoded.images == sizes.images[at] <= max_images
        assert item.encoded.label_tokens == 2 * len(ids)


def test_samples_are_found_wherever_they_lie_and_other_pixels_stay_apart():
    prompts = [[0, (1,)], [1, (1,)], [(2, 2)], [0, (2, 2)], [1, (3,) * 40], [2, (1,)], [0]]
    (members, _), _ = grouped(prompts, max_tokens=500, share_prefix=True)
    assert sorted(map(sorted, members)) == [[0, 3, 6], [1, 4], [2], [5]]


def test_a_group_that_is_too_large_is_divided_between_its_subtrees():
    prompts = [[0, second, (last,)] for last in (1, 2, 3) for second in (1, 2)]
    (members, _), _ = grouped(prompts, max_tokens=45, share_prefix=True)
    assert sorted(map(sorted, members)) == [[0, 2, 4], [1, 3, 5]]

"""Generated tables of sizes, and slow but plain packers to compare with."""

from collections.abc import Sequence
from functools import cache

import numpy as np
from hypothesis import settings, strategies as st

from vlmpack.planning import Plan, Sizes

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=120)


def tiled_mix(samples: int, text_share: float = 0.0) -> Sizes:
    """Like a tiling model's data: 1 to 5 tiles of 256 tokens and some text, from four sources."""
    random = np.random.default_rng(0)
    source = random.integers(0, 3, samples)
    tiles = np.where(
        random.random(samples) < 0.3 + 0.25 * source, 5, random.choice([1, 3, 3], samples)
    )
    tokens = 256 * tiles + 30 + random.lognormal(3 + 0.8 * source, 0.5).clip(0, 900).astype(int)
    text = random.random(samples) < text_share
    tokens[text], tiles[text], source[text] = random.integers(20, 2000, text.sum()), 0, 3
    return Sizes(tokens=tokens, images=tiles, source=source, source_names=("a", "b", "c", "text"))


def cut_from_full_rows(rows: int, max_tokens: int, pieces: int) -> np.ndarray:
    """Lengths whose optimum is known: `rows` full rows, each cut into `pieces` of like length."""
    random = np.random.default_rng(0)
    cuts = (np.arange(1, pieces) + random.uniform(-0.2, 0.2, (rows, pieces - 1))) / pieces
    lengths = np.diff((cuts * max_tokens).astype(int), prepend=0, append=max_tokens)
    return random.permutation(lengths.ravel())


@st.composite
def problems(draw, most_samples: int = 60, dummy: bool = False) -> tuple[Sizes, dict]:
    """Samples that each fit alone, and any mix of the three budgets."""
    max_tokens = draw(st.sampled_from([1, 7, 30, 100, 4096, 131_072]))
    budgets = {
        "max_tokens": max_tokens,
        "max_images": draw(st.none() | st.integers(0, 6)),
        "max_image_tokens": draw(st.none() | st.integers(1, max_tokens)),
    }
    if dummy:
        budgets["dummy_tokens"] = draw(st.integers(0, max_tokens // 2))
    random = np.random.default_rng(draw(st.integers(0, 2**32)))
    samples = int(random.integers(1, most_samples + 1))
    longest = max(max_tokens // draw(st.sampled_from([1, 2, 2, 5])), 1)
    tokens = random.integers(draw(st.sampled_from([0, 1, longest // 2])), longest + 1, samples)
    most_images = 4 if budgets["max_images"] is None else budgets["max_images"]
    images = random.integers(0, min(most_images, 3) + 1, samples) * (tokens > 0)
    most = np.minimum(tokens, budgets["max_image_tokens"] or max_tokens)
    image_tokens = random.integers(1, np.maximum(most, 1) + 1) * (images > 0)
    tokens[images == 0] = tokens[images == 0].clip(0, max_tokens - budgets.get("dummy_tokens", 0))
    return Sizes(tokens=tokens, images=images, image_tokens=image_tokens), budgets


def row_fits(row: Sequence[int], sizes: Sizes, budgets: dict) -> bool:
    """Whether the samples may share a row."""
    row = list(row)
    images = 0 if sizes.images is None else int(sizes.images[row].sum())
    dummy = 0 if images else budgets.get("dummy_tokens", 0)
    if int(sizes.tokens[row].sum()) + dummy > budgets["max_tokens"]:
        return False
    if budgets.get("max_images") is not None and images > budgets["max_images"]:
        return False
    most = budgets.get("max_image_tokens")
    return most is None or int(sizes.image_tokens[row].sum()) <= most


def fewest_rows(sizes: Sizes, budgets: dict) -> int:
    """The exact optimum, by trying every partition."""
    samples = range(len(sizes))
    subsets = [[at for at in samples if mask >> at & 1] for mask in range(1 << len(sizes))]
    allowed = [row_fits(subset, sizes, budgets) for subset in subsets]

    @cache
    def fewest(mask: int) -> int:
        best, row = len(sizes) if mask else 0, mask
        while row:
            if allowed[row] and row & mask & -mask:
                best = min(best, 1 + fewest(mask ^ row))
            row = (row - 1) & mask
        return best

    return fewest(len(subsets) - 1)


def all_rows(plan: Plan) -> list[list[int]]:
    """Every row of an epoch, as the ranks would read them."""
    ranks, batches = range(plan.settings.world_size), range(plan.batches)
    return [row.tolist() for index in batches for rank in ranks for row in plan.batch(rank, index)]

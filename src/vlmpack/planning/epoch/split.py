"""The train/eval split, as a pure function of content hashes and a seed."""

import numpy as np
from numpy.typing import NDArray

from vlmpack.errors import SettingsError
from vlmpack.planning.jit import compiled

Hashes = NDArray[np.uint64]
Links = tuple[NDArray[np.int64], Hashes]  # pairs of a sample's position and a hash that it holds

_NO_NAME = np.iinfo(np.uint64).max


# A value is common if it is held by at least so many samples, and by more than this share.
_COMMON = ((5, 0.5), (20, 0.1), (500, 0.01))
_MANY, _FAR_COMMONER = 20, 10


def group_names(
    content: Hashes, images: Links, column: Hashes | None = None, beginnings: Links | None = None
) -> Hashes:
    """A hash naming each sample's group. Samples are linked by any hash that they share.

    A group's name is its smallest column hash, else its smallest image hash, else its content hash.
    So adding a sample about a known image, or with a known column value, renames nothing.
    """
    positions = np.arange(len(content))
    links = [(positions, content), images, *([] if column is None else [(positions, column)])]
    roots = _roots(len(content), links if beginnings is None else [*links, beginnings])
    names = np.zeros(len(content), np.uint64)
    for owners, hashes in links:
        least = np.full(len(content), _NO_NAME, np.uint64)
        np.minimum.at(least, roots[owners], hashes)
        names = np.where(least == _NO_NAME, names, least)
    return names[roots]


def is_common(counts: NDArray[np.int64], total: int) -> NDArray[np.bool_]:
    """Whether what so many of `total` samples hold is part of the task, and not of one sample."""
    return counts >= min(max(least, int(share * total) + 1) for least, share in _COMMON)


def common_beginnings(beginnings: Links, others: int, *, lenient: bool = False) -> Hashes:
    """The beginnings that are a fixed instruction or greeting, as many conversations have them.

    Each sample's hashes come in order, and `others` samples have none. A conversation that another
    one continues is not counted, so the many steps of one agent make nothing common. With
    `lenient`, a beginning is also common if it is held far more often than the usual prompt.
    """
    owners, hashes = beginnings
    if not len(hashes):
        return hashes
    is_last = np.append(owners[1:] != owners[:-1], True)
    ends, first = np.unique(hashes[is_last], return_index=True)
    whole = owners[is_last][first[~np.isin(ends, hashes[~is_last])]]
    is_counted = np.isin(owners, whole)
    values, counts = np.unique(hashes[is_counted], return_counts=True)
    found = is_common(counts, len(whole) + others)
    if lenient and len(whole):
        prompts = hashes[is_counted & np.roll(is_last, 1)]
        usual = np.median(np.unique(prompts, return_counts=True)[1])
        found |= counts >= max(_MANY, _FAR_COMMONER * usual)
    return values[found]


def joined(roots: NDArray[np.int64], pairs: NDArray[np.int64]) -> NDArray[np.int64]:
    """Join the groups of each pair in `roots`, which gives the first member of each one's group."""
    _union_equal_neighbours(roots, pairs.ravel(), np.arange(len(pairs), dtype=np.uint64).repeat(2))
    _flatten(roots)
    return roots


def _roots(count: int, links: list[Links]) -> NDArray[np.int64]:
    roots = np.arange(count)
    for owners, hashes in links:
        order = np.argsort(hashes)
        _union_equal_neighbours(roots, owners[order], hashes[order])
    _flatten(roots)
    return roots


def check_fraction(eval_fraction: float) -> None:
    if not 0 <= eval_fraction < 1:
        raise SettingsError(
            f"eval_fraction must be at least 0 and under 1, not {eval_fraction!r}. "
            "For a number of samples, use eval_size."
        )


def by_fraction(names: Hashes, eval_fraction: float, seed: int) -> NDArray[np.bool_]:
    """Which samples are for evaluation. Each group is decided independently of the others."""
    return _scores(names, seed) < np.uint64(int(eval_fraction * 2**64))


def by_size(names: Hashes, eval_size: int, seed: int) -> NDArray[np.bool_]:
    """Which samples are for evaluation: whole groups, as many as stay within `eval_size`."""
    if not isinstance(eval_size, int | np.integer) or not 0 <= eval_size < len(names):
        raise SettingsError(
            f"eval_size must be a whole number from 0 to {len(names) - 1}, as there are "
            f"{len(names)} samples, not {eval_size!r}. For a share, use eval_fraction."
        )
    _, group, sizes = np.unique(_scores(names, seed), return_inverse=True, return_counts=True)
    chosen: NDArray[np.bool_] = _first_that_fit(sizes, eval_size)[group]
    return chosen


def _scores(names: Hashes, seed: int) -> Hashes:
    return _scramble(names ^ _scramble(np.array([(seed + 1) % 2**64], np.uint64)))


def _scramble(values: Hashes) -> Hashes:
    """SplitMix64's finaliser. Changing it would move samples across every user's split."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


@compiled
def _union_equal_neighbours(
    roots: NDArray[np.int64], owners: NDArray[np.int64], hashes: Hashes
) -> None:
    for i in range(1, len(owners)):
        if hashes[i] != hashes[i - 1]:
            continue
        a, b = owners[i - 1], owners[i]
        while roots[a] != a:
            roots[a] = roots[roots[a]]
            a = roots[a]
        while roots[b] != b:
            roots[b] = roots[roots[b]]
            b = roots[b]
        roots[max(a, b)] = min(a, b)


@compiled
def _flatten(roots: NDArray[np.int64]) -> None:
    # A link always points to a lower position, which is already flat.
    for i in range(len(roots)):
        roots[i] = roots[roots[i]]


@compiled
def _first_that_fit(sizes: NDArray[np.int64], room: int) -> NDArray[np.bool_]:
    chosen = np.zeros(len(sizes), np.bool_)
    for i in range(len(sizes)):
        if sizes[i] <= room:
            chosen[i] = True
            room -= sizes[i]
    return chosen

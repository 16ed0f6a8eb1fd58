"""The `optimal` strategy: cheap searches first, and the pattern LP if they leave a gap.

Effort is limited by counts, never by the clock, so results do not depend on the machine's speed.

Samples of equal size are one kind, and every search works on counts of kinds:

1. Run `ffd`, `balanced` and a random fill. With few samples, branch and bound.
2. Solve the cutting-stock LP, round its solution down, and pack the rest as in step 1.
3. If rounding cost much, gather the unused room in a few rows, and solve those again.
4. Exchange samples between pairs of rows, to empty the lightest.

The lower bound is the best of those in `bounds.py` and of the LP with sizes rounded down. The LP's
dual prices are checked in integers, so the solver's error cannot raise the bound.
"""

import zlib
from collections.abc import Callable
from typing import TypeAlias

import numpy as np
import xxhash

from vlmpack.errors import DataError
from vlmpack.planning.jit import offsets_of
from vlmpack.planning.packing.bounds import MOST_SAMPLES, counting_bound, search_exactly
from vlmpack.planning.packing.cutting_stock import Coarse, coarsen, relax
from vlmpack.planning.packing.heuristics import balanced, first_fit_decreasing
from vlmpack.planning.packing.kinds import KindPacking, Kinds
from vlmpack.planning.packing.local_search import eliminate_rows, gather_slack
from vlmpack.planning.packing.row_filling import fill_rows
from vlmpack.planning.rows import Rows
from vlmpack.planning.shuffle import derive_seed, permutation

Store: TypeAlias = Callable[[str, Callable[[], bytes]], bytes]

_ROW_ENDINGS = 200_000
_MAX_EFFORT_DIVISOR = 10  # With less than a tenth of the effort, packings need more rows.
_LOCAL_SEARCH_SAMPLES = 8_000
_GATHER_SLACK_SAMPLES = 150_000
_NEGLIGIBLE_GAP = 20_000  # A gap of one row in 20,000 is not worth more search.

# Raise the number when the bytes, or what the search finds, change.
_FORMAT = b"vlmpack layout 1\n"


def optimal(kinds: Kinds, store: Store | None) -> tuple[KindPacking, int]:
    """The best packing found, never worse than ffd or balanced, and a lower bound on the rows."""
    if store is None:
        return _solve(kinds)
    stored = store(_cache_key(kinds), lambda: _encode(*_solve(kinds)))
    return _decode(stored, kinds)


def packs_within(kinds: Kinds, rows: int) -> bool:
    """Whether the search finds a packing of at most this many rows."""
    return counting_bound(kinds) <= rows and _solve(kinds, enough=rows)[0].rows <= rows


def integer_search(
    kinds: Kinds, seed: int, goal: int | None = None, *, haste: int = 1
) -> KindPacking:
    """The cheap part of the search. It uses only integers, so every machine gets the same result.

    It stops at `goal` rows. `haste` trades quality for speed: it divides the effort, and lets each
    pattern found be used for up to `haste` rows.
    """
    goal = counting_bound(kinds) if goal is None else goal
    divisor = min(haste, _MAX_EFFORT_DIVISOR)
    best = first_fit_decreasing(kinds)
    if best.rows > goal:
        best = _fewest(fill_rows(kinds, derive_seed(seed, 0), _ROW_ENDINGS // divisor, haste), best)
    if best.rows > goal:
        best = _eliminate_lightest(
            _fewest(best, balanced(kinds)), kinds, seed, goal, 1_000 // divisor
        )
    return best


def _solve(kinds: Kinds, enough: int = 0) -> tuple[KindPacking, int]:
    bound = counting_bound(kinds)
    best = integer_search(kinds, 0, max(bound, enough))

    def settled() -> bool:
        close = best.rows <= max(bound + bound // _NEGLIGIBLE_GAP, enough)
        return close or 0 < enough < bound

    if not settled() and kinds.samples <= MOST_SAMPLES:
        best, bound = search_exactly(kinds, best, bound)
    if settled():
        return best, bound
    coarse = coarsen(kinds)
    # Where rounding sizes up costs more than the whole gap, the LP has nothing to offer.
    if coarse.least_rows() < best.rows or best.rows > bound + 1 + bound // 100:
        packing, proven = _by_lp(kinds, coarse, best)
        best, bound = _fewest(best, packing), max(bound, proven)
        rounding = coarse.least_rows() - kinds.least_rows()
        if not settled() and rounding > bound // 700 and best.rows > bound + 1 + bound // 500:
            best = _fewest(best, _recover_rounding_loss(packing, kinds))
    if not settled():
        best = _eliminate_lightest(best, kinds, 1, bound, 30_000)
    return best, bound


def _fewest(*packings: KindPacking) -> KindPacking:
    return min(packings, key=lambda packing: packing.rows)


def _by_lp(kinds: Kinds, coarse: Coarse, start: KindPacking) -> tuple[KindPacking, int]:
    packing, bound = relax(kinds, coarse, start)
    rest = kinds.with_counts(kinds.count - packing.placed(kinds))
    return (packing + integer_search(rest, 0) if rest.samples else packing), bound


def _recover_rounding_loss(packing: KindPacking, kinds: Kinds) -> KindPacking:
    """Move the room that rounded sizes left in every row to a few rows, and pack those again."""
    bundle = -(-kinds.samples // _GATHER_SLACK_SAMPLES)
    bundles = packing.repeats // bundle
    rows, rest = packing.expanded(bundles), packing.without(bundles * bundle)
    if len(rows) > 1:
        rows = gather_slack(rows, kinds, derive_seed(0), min(1_000 * len(rows.members), 60_000_000))
        packing = rest + KindPacking(patterns=rows, repeats=np.full(len(rows), bundle))
    order = np.argsort(packing.fullness(kinds), kind="stable")
    taken = packing.first_rows(order, max(packing.rows // 6, 50))
    rest = packing.without(taken)
    freed = kinds.with_counts(kinds.count - rest.placed(kinds))
    again = integer_search(freed, 0)
    again = _fewest(again, _by_lp(freed, coarsen(freed), again)[0])
    return _fewest(packing, rest + again)


def _eliminate_lightest(
    packing: KindPacking, kinds: Kinds, seed: int, goal: int, effort: int
) -> KindPacking:
    """Local search on the lightest rows and as many random others, with `effort` per sample."""
    half = max(_LOCAL_SEARCH_SAMPLES * packing.rows // kinds.samples // 2, 2)
    taken = packing.first_rows(np.argsort(packing.fullness(kinds), kind="stable"), half)
    others = permutation(len(taken), seed, 1)
    others = others[taken[others] < packing.repeats[others]][:half]
    share = half // max(len(others), 1)
    taken[others] = np.minimum(taken[others] + share, packing.repeats[others])
    rows, rest = packing.expanded(taken), packing.without(taken)
    work = effort * min(len(rows.members) + 100, 1_000)
    return rest + KindPacking.once(
        eliminate_rows(rows, kinds, derive_seed(seed, 2), work, goal - rest.rows)
    )


def _cache_key(kinds: Kinds) -> str:
    """A digest of the size histogram, the budgets and the format."""
    digest = xxhash.xxh3_128(_FORMAT)
    for array in (kinds.limits, kinds.count, kinds.size):
        digest.update(array.astype("<i8").tobytes())
    return digest.hexdigest()


def _encode(packing: KindPacking, bound: int) -> bytes:
    """A header, then zlib of int32s: bound, pattern count, repeats, pattern lengths and kinds."""
    patterns = packing.patterns
    parts = [np.array([bound, len(patterns)]), packing.repeats, patterns.counts(), patterns.members]
    return _FORMAT + zlib.compress(np.concatenate(parts, dtype="<i4").tobytes(), 1)


def _decode(data: bytes, kinds: Kinds) -> tuple[KindPacking, int]:
    """The stored packing and bound, after checking that it packs exactly these samples."""
    try:
        return _parse(data, kinds)
    except (ValueError, zlib.error) as error:
        raise DataError(
            f"the stored packing {_cache_key(kinds)} cannot be used ({error}): "
            "delete it from the cache folder, and it will be solved again"
        ) from error


def _parse(data: bytes, kinds: Kinds) -> tuple[KindPacking, int]:
    if not data.startswith(_FORMAT):
        raise ValueError("it is not in this version's format")
    numbers = np.frombuffer(zlib.decompress(data[len(_FORMAT) :]), "<i4").astype(np.int32)
    bound, patterns = numbers[:2].tolist()
    repeats, counts, members = np.split(numbers[2:], [patterns, 2 * patterns])
    if not 0 < patterns == len(counts) or counts.sum() != len(members):
        raise ValueError("it is cut short")
    if min(repeats.min(), counts.min()) < 1 or not 0 <= members.min() <= members.max() < len(kinds):
        raise ValueError("it holds numbers out of range")
    packing = KindPacking(
        patterns=Rows(members, offsets_of(counts)), repeats=repeats.astype(np.int64)
    )
    if not packing.solves(kinds) or not kinds.least_rows() <= bound <= packing.rows:
        raise ValueError("it does not pack these samples within these budgets")
    return packing, bound

"""The solution of `optimal` as bytes, for a cache or for other ranks."""

import zlib

import numpy as np
import xxhash

from vlmpack.errors import DataError
from vlmpack.planning.jit import offsets_of
from vlmpack.planning.packing.kind_packing import KindPacking
from vlmpack.planning.packing.kinds import Kinds
from vlmpack.planning.rows import Rows

# Raise the number when the bytes, or what the search finds, change.
_FORMAT = b"vlmpack layout 1\n"


def key_of(kinds: Kinds) -> str:
    """A digest of the size histogram, the budgets and the format."""
    digest = xxhash.xxh3_128(_FORMAT)
    for array in (kinds.limits, kinds.count, kinds.size):
        digest.update(array.astype("<i8").tobytes())
    return digest.hexdigest()


def encode(layout: KindPacking, bound: int) -> bytes:
    """The format's name, then deflated: bound, patterns, their repeats, lengths and kinds."""
    patterns = layout.patterns
    parts = [np.array([bound, len(patterns)]), layout.repeats, patterns.counts(), patterns.members]
    return _FORMAT + zlib.compress(np.concatenate(parts, dtype="<i4").tobytes(), 1)


def decode(data: bytes, kinds: Kinds) -> tuple[KindPacking, int]:
    """The layout and bound, once it is checked that the layout packs exactly these samples."""
    try:
        return _checked(data, kinds)
    except (ValueError, zlib.error) as error:
        raise DataError(
            f"the stored packing {key_of(kinds)} cannot be used ({error}): "
            "delete it from the cache folder, and it will be solved again"
        ) from error


def _checked(data: bytes, kinds: Kinds) -> tuple[KindPacking, int]:
    if not data.startswith(_FORMAT):
        raise ValueError("it is not in this version's format")
    numbers = np.frombuffer(zlib.decompress(data[len(_FORMAT) :]), "<i4").astype(np.int32)
    bound, patterns = numbers[:2].tolist()
    repeats, counts, members = np.split(numbers[2:], [patterns, 2 * patterns])
    if not 0 < patterns == len(counts) or counts.sum() != len(members):
        raise ValueError("it is cut short")
    if min(repeats.min(), counts.min()) < 1 or not 0 <= members.min() <= members.max() < len(kinds):
        raise ValueError("it holds numbers out of range")
    layout = KindPacking(
        patterns=Rows(members, offsets_of(counts)), repeats=repeats.astype(np.int64)
    )
    if not layout.solves(kinds) or not kinds.least_rows() <= bound <= layout.rows:
        raise ValueError("it does not pack these samples within these budgets")
    return layout, bound

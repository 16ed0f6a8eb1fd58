"""The columns of a shard's measurements, which have one line a sample."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from vlmpack.models.encoding.encoded import Encoded
from vlmpack.notices import Notice, merged
from vlmpack.questions import from_json, to_json
from vlmpack.sample import SIZE_TYPES, MediaSize
from vlmpack.sources.shard import Locator

FORMAT_VERSION = 14
METADATA = {b"vlmpack.index": str(FORMAT_VERSION).encode()}

Int32s = NDArray[np.int32]


@dataclass(kw_only=True, slots=True)
class Measurement:
    """What measuring found out about one sample.

    A bad record has a `cause` and nothing `encoded`; a shortened conversation has both.
    `piece` is above 0 for the later pieces of a divided conversation, and for the samples of a
    record's other answers, which `answer` numbers. With `has_random_prompt`,
    each epoch draws the sample's prompt, and `encoded` has the longest.
    """

    locator: Locator
    piece: int = 0
    answer: int = 0
    has_random_prompt: bool = False
    has_boxes: bool = False  # whether an answer says where something is in the media
    encoded: Encoded | None = None
    hash: int = 0
    settings_hash: int = 0
    step_hash: int = 0
    earlier_hash: int = 0
    beginnings: Sequence[int] = ()
    media_hashes: Sequence[int] = ()
    media_sizes: Sequence[MediaSize] = ()
    media_paths: Sequence[str] = ()
    media_stamps: Sequence[int] = ()
    plain_paths: Sequence[str] = ()
    prefixes: Sequence[int] = ()
    cause: str | None = None
    detail: str | None = None
    notices: Sequence[Notice] = ()

    @property
    def kinds(self) -> int:
        """The sum of `KIND_BITS` for the kinds of media that it has."""
        return sum({1 << _SIZE_TYPES.index(type(size)) for size in self.media_sizes})


def _pack_weights(values: NDArray[np.float32]) -> Int32s:
    """The lengths of the stretches of equal weights, and then the bits of those weights."""
    if not len(values):
        return np.empty(0, np.int32)
    starts = [0, *((values[1:] != values[:-1]).nonzero()[0] + 1).tolist()]
    lengths = [end - start for start, end in zip(starts, [*starts[1:], len(values)], strict=True)]
    return np.concatenate([lengths, values[starts].view(np.int32)], dtype=np.int32)


def _unpack_weights(stored: Int32s) -> NDArray[np.float32]:
    half = len(stored) // 2
    return stored[half:].view(np.float32).repeat(stored[:half])


def _pack_repeats(repeats: Int32s) -> Int32s:
    """How many there are, where they are not 1, and what they are there."""
    where = (repeats != 1).nonzero()[0]
    return np.concatenate([[len(repeats)], where, repeats[where]], dtype=np.int32)


def _unpack_repeats(stored: Int32s) -> Int32s:
    repeats = _ONE.repeat(stored[0])
    if half := len(stored) // 2:
        repeats[stored[1:-half]] = stored[-half:]
    return repeats


def _pack_sizes(sizes: Sequence[MediaSize]) -> list[int]:
    """For each part, the number of its kind and then its size."""
    return [number for size in sizes for number in (_SIZE_TYPES.index(type(size)), *size)]


def _unpack_sizes(stored: Int32s) -> list[MediaSize]:
    numbers, sizes = iter(stored.tolist()), []
    for kind in numbers:
        sizes.append(_SIZE_TYPES[kind](*islice(numbers, len(_SIZE_TYPES[kind]._fields))))
    return sizes


def _pack_paths(paths: Sequence[str]) -> NDArray[np.uint8]:
    return np.frombuffer(os.fsencode("\0".join([*paths, ""])), np.uint8)


def _unpack_paths(stored: NDArray[np.uint8]) -> list[str]:
    return os.fsdecode(stored.tobytes()).split("\0")[:-1]


def _unpack_pairs(stored: Int32s) -> tuple[tuple[int, ...], ...]:
    return tuple(map(tuple, stored.reshape(-1, 2).tolist())) if len(stored) else ()


def _notices_counted(lines: Sequence[Measurement]) -> list[str | None]:
    """Each kind of notice on the first line that has it, with the count of all these lines."""
    noted = [(at, notice) for at, line in enumerate(lines) for notice in line.notices]
    first_at = {notice.kind: at for at, notice in reversed(noted)}
    kept: dict[int, list[Notice]] = {}
    for notice in merged(notice for _, notice in noted):
        kept.setdefault(first_at.get(notice.kind, noted[-1][0]), []).append(notice)
    return [to_json(kept[at]) if at in kept else None for at in range(len(lines))]


def _as_it_is(value: Any) -> Any:
    return value


class Column(NamedTuple):
    """Stores the attribute of its name, of a `Measurement` or else of its `Encoded`.

    `pack` and `unpack` convert one value to and from its stored form. A column that is `whole`
    is also an array on `Index`, with a value for every sample id.
    """

    type: pa.DataType
    pack: Callable[[Any], Any] = _as_it_is
    unpack: Callable[[Any], Any] = _as_it_is
    whole: bool = False


_INT32S = pa.list_(pa.int32())
_PAIRS = Column(_INT32S, lambda pairs: list(chain(*pairs)), _unpack_pairs)
_NUMBERS = Column(_INT32S, unpack=lambda stored: tuple(stored.tolist()))
COLUMNS = {
    "locator": Column(pa.list_(pa.int64(), 3), unpack=lambda stored: Locator(*stored.tolist())),
    "piece": Column(pa.int32()),
    "answer": Column(pa.int16()),
    "tokens": Column(pa.int32(), whole=True),  # 0 marks a bad record
    "images": Column(pa.int32(), whole=True),
    "image_tokens": Column(pa.int32(), whole=True),
    "overrun": Column(pa.int32(), whole=True),
    "label_tokens": Column(pa.int32(), whole=True),
    "label_weight": Column(pa.float32(), whole=True),
    "kinds": Column(pa.int8(), whole=True),
    "has_random_prompt": Column(pa.int8(), int, bool),
    "has_boxes": Column(pa.int8(), int, bool),
    "hash": Column(pa.uint64(), whole=True),
    "settings_hash": Column(pa.uint64()),
    "step_hash": Column(pa.uint64()),
    "earlier_hash": Column(pa.uint64()),
    "beginnings": Column(pa.list_(pa.uint64())),
    "media_hashes": Column(pa.list_(pa.uint64()), unpack=np.ndarray.tolist),
    "media_sizes": Column(_INT32S, _pack_sizes, _unpack_sizes),
    "media_paths": Column(pa.list_(pa.string())),
    "media_stamps": Column(pa.list_(pa.uint64())),
    "plain_paths": Column(pa.list_(pa.uint8()), _pack_paths, _unpack_paths),
    "prefixes": Column(pa.list_(pa.uint64())),  # the words of `Prefixes`
    "ids": Column(_INT32S),
    "repeats": Column(_INT32S, _pack_repeats, _unpack_repeats),
    "weights": Column(_INT32S, _pack_weights, _unpack_weights),
    "forks": _PAIRS,
    "leaves": _PAIRS,
    "rejected": _NUMBERS,
    "media_order": _NUMBERS,
    "media_counts": _NUMBERS,
    "notices": Column(pa.string(), unpack=from_json),
    "cause": Column(pa.string()),
    # A message may quote text that is not valid Unicode.
    "detail": Column(pa.string(), lambda text: text and text.encode(errors="backslashreplace")),
}
SCHEMA = pa.schema({name: column.type for name, column in COLUMNS.items()}, metadata=METADATA)
SIZES_SCHEMA = pa.schema([f for f in SCHEMA if COLUMNS[f.name].whole], metadata=METADATA)

_SIZE_TYPES = list(SIZE_TYPES.values())
_EMPTY, _ONE = np.empty(0, np.int32), np.ones(1, np.int32)
_NOTHING = Encoded(
    ids=_EMPTY,
    repeats=_EMPTY,
    scored=_EMPTY > 0,
    weights=_EMPTY.astype(np.float32),
    images=0,
    image_tokens=0,
)


def _packed(values: Iterable[Any], pack: Callable[[Any], Any]) -> list[Any]:
    """The pieces of a record share some long values, which are packed once."""
    if pack is _as_it_is:
        return list(values)
    last = packed = object()
    return [packed if value is last else (packed := pack(last := value)) for value in values]


def to_table(lines: Sequence[Measurement]) -> pa.Table:
    encoded = [line.encoded or _NOTHING for line in lines]
    columns = {}
    for name, column in COLUMNS.items():
        owners = lines if hasattr(Measurement, name) else encoded
        columns[name] = _packed(map(attrgetter(name), owners), column.pack)
    return pa.table(columns | {"notices": _notices_counted(lines)}, schema=SCHEMA)

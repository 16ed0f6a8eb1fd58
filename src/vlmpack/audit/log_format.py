"""What the writer and the reader of a log agree on. docs/architecture.md describes the lines."""

import base64
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

FORMAT = "vlmpack-audit"
VERSION = 1

SampleId = int | str
Ints = NDArray[np.int64]

_CHUNK_IDS = 1 << 20


def is_training(split: str) -> bool:
    """Whether a split is trained on. All others are evaluation."""
    return split.lower().startswith("train")


def pack_ids(ids: NDArray[np.integer[Any]]) -> list[list[Any]]:
    """Delta-encode sorted ids as chunks of [first id, count, bytes per gap, base64 of zlib]."""
    chunks = []
    for start in range(0, len(ids), _CHUNK_IDS):
        chunk = ids[start : start + _CHUNK_IDS]
        gaps = np.diff(chunk, prepend=chunk[:1])
        width = np.min_scalar_type(int(gaps.max())).itemsize
        deflater = zlib.compressobj(strategy=zlib.Z_RLE)
        packed = deflater.compress(gaps.astype(f"<u{width}").tobytes()) + deflater.flush()
        chunks.append([int(chunk[0]), len(chunk), width, base64.b64encode(packed).decode()])
    return chunks


def unpack_ids(chunks: Sequence[Sequence[Any]]) -> Ints:
    """The reverse of `pack_ids`. Raises ValueError for chunks that it did not make."""
    pieces = [np.empty(0, np.int64)]
    for first, count, width, text in chunks:
        if not 0 < count <= _CHUNK_IDS or width not in (1, 2, 4, 8):
            raise ValueError(f"a chunk of {count} ids with {width} bytes each is impossible")
        inflater = zlib.decompressobj()
        try:
            gaps = inflater.decompress(base64.b64decode(text), count * width + 1)
        except zlib.error as error:
            raise ValueError(f"a chunk of ids is damaged ({error})") from error
        if len(gaps) != count * width or not inflater.eof:
            raise ValueError(f"a chunk does not hold the {count} ids that it claims")
        pieces.append(first + np.cumsum(np.frombuffer(gaps, f"<u{width}"), dtype=np.int64))
    return np.concatenate(pieces)

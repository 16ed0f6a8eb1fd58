"""Tokenise each distinct word once, for tokenizers that never join a word to the next."""

import re
from collections.abc import Sequence
from itertools import filterfalse, pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from tokenizers import Tokenizer

from vlmpack.models.encoding.token_widths import steps_of

_CAPACITY = 1 << 18
_LONGEST_KEPT = 64  # characters
_FEW = 64  # words that are not worth starting the tokenizer's thread pool for
# Qwen's and Llama 3's patterns. As in GPT-2's, which ByteLevel has built in, no match runs from a
# visible character into a space, and none looks behind.
_PATTERNS = [
    {
        "Regex": r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
        + digits
        + r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    }
    for digits in (r"\p{N}", r"\p{N}{1,3}")
]


def splits_at_spaces(backend: Tokenizer) -> bool:
    """Whether a byte-level tokenizer always starts a token at a space that follows a word."""
    steps = steps_of(backend.pre_tokenizer, "pretokenizers")
    splits = [step for step in steps if step["type"] == "Split"]
    added = backend.get_added_tokens_decoder().values()
    return (
        bool(steps and (splits or steps[-1].get("use_regex")))
        and steps[-1]["type"] == "ByteLevel"
        and all(s["pattern"] in _PATTERNS and s["behavior"] == "Isolated" for s in splits)
        and not any(token.single_word or re.search(r"\S ", token.content) for token in added)
        and not any(token.content.startswith(" ") and token.content.strip() for token in added)
        and not getattr(backend.model, "dropout", None)
    )


class WordCache:
    """Safe to share among threads: a full cache is replaced, never emptied."""

    def __init__(self, backend: Tokenizer) -> None:
        self._backend = backend
        self._ids: dict[str, bytes] = {}

    def tokenize(self, texts: Sequence[str]) -> list[NDArray[np.int32]]:
        if len(self._ids) > _CAPACITY:
            self._ids = {}
        known, encoded = self._ids, [text.encode() for text in texts]
        edges = np.cumsum([0, *map(len, encoded)])
        # Arrow finds the distinct words, so that Python sees only those.
        words, starts = _words(b"".join(encoded), edges)
        numbered = words.dictionary_encode()
        distinct = numbered.dictionary.to_numpy(zero_copy_only=False).tolist()
        new = self._encoded(list(filterfalse(known.__contains__, distinct)))
        known.update((word, ids) for word, ids in new.items() if len(word) <= _LONGEST_KEPT)
        each = pa.array([new[w] if w in new else known[w] for w in distinct], pa.large_binary())
        _, offsets, values = each.take(numbered.indices).buffers()
        places = np.frombuffer(offsets, np.int64)[starts.searchsorted(edges)] // 4
        ids = np.frombuffer(values or b"", np.int32)
        return [ids[start:end] for start, end in pairwise(places.tolist())]

    def _encoded(self, texts: Sequence[str]) -> dict[str, bytes]:
        is_little = len(texts) < _FEW and sum(map(len, texts)) < _FEW * _LONGEST_KEPT
        backend = self._backend
        encodings = map(backend.encode, texts) if is_little else backend.encode_batch_fast(texts)
        pairs = zip(texts, encodings, strict=True)
        return {word: np.array(encoding.ids, np.int32).tobytes() for word, encoding in pairs}

    def __reduce__(self) -> tuple[Any, ...]:
        return WordCache, (self._backend,)


def _words(text: bytes, edges: NDArray[np.int64]) -> tuple[pa.Array, NDArray[np.int64]]:
    """Words, and where they start: at `edges`, and at each space after a visible ASCII byte."""
    values, is_start = np.frombuffer(text, np.uint8), np.empty(len(text) + 1, np.bool_)
    is_start[1:-1] = (values[1:] == ord(" ")) & (values[:-1] > ord(" ")) & (values[:-1] <= ord("~"))
    is_start[edges] = True
    starts = np.flatnonzero(is_start)
    buffers = [None, pa.py_buffer(starts), pa.py_buffer(text)]
    return pa.Array.from_buffers(pa.large_string(), len(starts) - 1, buffers), starts

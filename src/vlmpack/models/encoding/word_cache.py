"""Tokenise each distinct word once, for tokenizers that never join a word to the next."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from vlmpack.models.encoding.token_widths import steps_of

_SPACE_AFTER_WORD = re.compile(" (?<=[!-~] )")
_FIRST = "\ud800"  # marks a word with no space before it; no text holds a lone surrogate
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
        known = self._ids
        split = [_SPACE_AFTER_WORD.split(_FIRST + text) for text in texts]
        distinct = set[str]().union(*split)
        new = self._encoded([word for word in distinct if word not in known])
        known.update((word, ids) for word, ids in new.items() if len(word) <= _LONGEST_KEPT)
        ids = {word: new[word] if word in new else known[word] for word in distinct}
        return [np.frombuffer(b"".join(map(ids.__getitem__, words)), np.int32) for words in split]

    def _encoded(self, words: Sequence[str]) -> dict[str, bytes]:
        texts = [word[1:] if word.startswith(_FIRST) else " " + word for word in words]
        is_little = len(texts) < _FEW and sum(map(len, texts)) < _FEW * _LONGEST_KEPT
        backend = self._backend
        encodings = map(backend.encode, texts) if is_little else backend.encode_batch_fast(texts)
        pairs = zip(words, encodings, strict=True)
        return {word: np.array(encoding.ids, np.int32).tobytes() for word, encoding in pairs}

    def __reduce__(self) -> tuple[Any, ...]:
        return WordCache, (self._backend,)

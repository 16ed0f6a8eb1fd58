"""Where a byte-level tokenizer's tokens lie in a text, found from their ids.

The tokenizer is much quicker when it is not asked for offsets.
"""

import json
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer, models

_UNKNOWN = -(1 << 40)  # spoils any sum that it is part of


class TokenWidths:
    """`apply` if each token is a run of the text's own bytes, so that no byte is added."""

    def __init__(self, backend: Tokenizer, size: int) -> None:
        self._backend = backend
        normalizers = {step["type"] for step in steps_of(backend.normalizer, "normalizers")}
        self._composes = bool(normalizers)
        steps, model = steps_of(backend.pre_tokenizer, "pretokenizers"), backend.model
        added = backend.get_added_tokens_decoder()
        others = [step for step in steps if step["type"] not in ("Split", "Digits")]
        self.apply = (
            normalizers <= {"NFC"}
            and [(s["type"], s.get("add_prefix_space")) for s in others] == [("ByteLevel", False)]
            and isinstance(model, models.BPE)
            and not (model.continuing_subword_prefix or model.end_of_word_suffix)
            and not (model.unk_token or model.byte_fallback)
            and not any(token.lstrip or token.rstrip for token in added.values())
        )
        self._widths = np.zeros(size, np.int64)  # 0 until a token is first seen
        for own_id, token in added.items():
            text = token.content
            is_ambiguous = model.token_to_id(text) is not None and not text.isascii()
            self._widths[own_id] = _UNKNOWN if is_ambiguous else len(text.encode())

    def token_ranges(
        self, text: str, ids: NDArray[np.int32], spans: Sequence[tuple[int, int]]
    ) -> list[tuple[int, int]] | None:
        """The tokens that touch each span. None if the tokenizer changed or dropped a byte."""
        if self._composes and not unicodedata.is_normalized("NFC", text):
            return None
        edges = _byte_offsets(text, [len(text), *(edge for span in spans for edge in span)])
        ends = self._of(ids).cumsum()
        if not len(ends) or ends[-1] != edges[0]:
            return None
        firsts = ends.searchsorted(edges[1::2], "right").tolist()
        lasts = ends.searchsorted(edges[2::2]).tolist()
        found = zip(firsts, lasts, edges[2::2], strict=True)
        return [(first, last + 1 if end else 0) for first, last, end in found]

    def _of(self, ids: NDArray[np.int32]) -> NDArray[np.int64]:
        widths = self._widths.take(ids)
        if np.count_nonzero(widths) == len(widths):
            return widths
        if not self._widths.flags.writeable:  # as Ray unpickles it
            self._widths = self._widths.copy()
        for new in set(ids[widths == 0].tolist()):  # the vocabulary has a character for each byte
            self._widths[new] = len(self._backend.id_to_token(new) or "")
        return self._widths.take(ids)


def _byte_offsets(text: str, positions: Sequence[int]) -> list[int]:
    """Where characters of `text` begin in its UTF-8."""
    found, previous, total = {}, 0, 0
    for position in sorted(positions):
        total += len(text[previous:position].encode())
        found[position], previous = total, position
    return [found[position] for position in positions]


def steps_of(stage: Any, key: str) -> list[dict[str, Any]]:
    """The settings of a normalizer or pre-tokenizer, or of each one in a sequence of them."""
    if stage is None:
        return []
    settings = json.loads(stage.__getstate__())
    return list(settings.get(key, [settings]))

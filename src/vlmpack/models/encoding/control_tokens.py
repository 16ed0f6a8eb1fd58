"""A tokenizer for which only the chat template's control tokens are control tokens.

`escape` replaces the first character of each control token in a sample's text with a private-use
stand-in. After rendering, `respell` swaps the spellings: the template's tokens get the stand-in and
the sample's get their character back. The tokenizer here knows only the stand-in spelling, so it
reads the sample's as ordinary text. No step changes a length, so character offsets stay valid.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Container, Iterable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from tokenizers import AddedToken, Encoding, Tokenizer

from vlmpack.errors import BadRecordError
from vlmpack.models.encoding.token_widths import TokenWidths
from vlmpack.models.encoding.word_cache import WordCache, splits_at_spaces

SLOT = "\U0010f000"  # stands for a sample's text when the template is probed
_FIRST_STAND_IN = ord(SLOT) + 1
_LONG_TEXT = 1 << 16  # characters
_UNUSABLE = re.compile("[\ud800-\udfff\U0010f000-\U0010f0ff]")


def any_of(tokens: Iterable[str]) -> str:
    """A pattern for the longest of `tokens` at a position."""
    ordered = sorted(tokens, key=lambda token: (-len(token), token))
    return "|".join(map(re.escape, ordered)) or "(?!)"


class TextTokens(NamedTuple):
    """A text's ids in the guarded tokenizer's numbering, with its offsets if they were made."""

    own: NDArray[np.int32]
    encoding: Encoding | None = None


def _with_offsets(encoding: Encoding) -> TextTokens:
    return TextTokens(np.array(encoding.ids, np.int32), encoding)


class GuardedTokenizer:
    """Tokenises as `tokenizer` does, except that escaped control tokens stay text."""

    def __init__(self, tokenizer: Any, control: Collection[str], allowed: Collection[str]) -> None:
        initials = sorted({token[0] for token in control})
        self._stand_in = {char: chr(_FIRST_STAND_IN + at) for at, char in enumerate(initials)}
        self._original = {stand_in: char for char, stand_in in self._stand_in.items()}
        self._forbidden = re.compile(any_of(set(control) - set(allowed)))
        self._other_spelling = {each: self._stand_in[each[0]] + each[1:] for each in control}
        self._any_token = re.compile(f"({any_of(control)})")  # quicker, where all begin alike
        self._other_spelling |= self._original
        self._either_spelling = re.compile(f"({any_of(self._other_spelling)})")

        source = tokenizer.backend_tokenizer
        self._backend = Tokenizer(source.model)
        if source.normalizer is not None:
            self._backend.normalizer = source.normalizer
        if source.pre_tokenizer is not None:
            self._backend.pre_tokenizer = source.pre_tokenizer
        added = dict(sorted(source.get_added_tokens_decoder().items()))
        respelled = {
            real_id: self._respelled(token) if token.content in control else token
            for real_id, token in added.items()
        }
        self._backend.add_tokens(list(respelled.values()))

        known = {t.content: i for i, t in self._backend.get_added_tokens_decoder().items()}
        own_ids = [known[token.content] for token in respelled.values()]
        size = max([self._backend.get_vocab_size(), len(tokenizer), *own_ids, *added]) + 1
        self._real_ids = np.arange(size, dtype=np.int32)
        # Some vocabularies can also spell a control token from its characters.
        for real_id, token in added.items():
            if token.content in control and real_id != tokenizer.unk_token_id:
                self._real_ids[real_id] = -1
        self._real_ids[own_ids] = list(respelled)
        self._widths = TokenWidths(self._backend, size)
        by_words = self._widths.apply and splits_at_spaces(self._backend)
        self._words = WordCache(self._backend) if by_words else None

    def escape(self, texts: Sequence[str], keeping: Container[str] = ()) -> Sequence[str]:
        """One turn's texts with control tokens escaped, even those that span two texts.

        Tokens in `keeping` are left as they are.
        """
        joined = "".join(texts)
        if not joined.isascii() and (unusable := _UNUSABLE.search(joined)):
            raise BadRecordError(
                "unusable character",
                f"the text holds U+{ord(unusable.group()):04X}, half of a surrogate pair or a "
                "private-use character that vlmpack reserves; remove it",
            )
        match = self._forbidden.search(joined)
        if match is None:
            return texts
        characters = list(joined)
        while match:
            if match.group() not in keeping:
                characters[match.start()] = self._stand_in[match.group()[0]]
            match = self._forbidden.search(joined, match.start() + 1)
        ends = np.cumsum([len(text) for text in texts]).tolist()
        return ["".join(characters[a:b]) for a, b in zip([0, *ends], ends, strict=False)]

    def is_plain(self, text: str) -> bool:
        """Whether `escape` would leave every part of `text` as it is."""
        return not self._forbidden.search(text) and (text.isascii() or not _UNUSABLE.search(text))

    def spelt_out(self, text: str) -> list[str]:
        """The control tokens that `escape` turns into ordinary text."""
        return self._forbidden.findall(text)

    def respell(self, rendering: str) -> str:
        """A rendering, or a part that begins and ends between tokens, ready for `tokenize`."""
        is_escaped = any(map(rendering.__contains__, self._original))
        pieces = (self._either_spelling if is_escaped else self._any_token).split(rendering)
        pieces[1::2] = map(self._other_spelling.__getitem__, pieces[1::2])
        return "".join(pieces)

    def tokenize(self, texts: Sequence[str]) -> list[TextTokens]:
        """What `ids` and `located` need, in the quickest way that is exact for this tokenizer."""
        if self._words:
            return [TextTokens(own) for own in self._words.tokenize(texts)]
        backend = self._backend
        if len(texts) == 1 and len(texts[0]) < _LONG_TEXT:  # a batch starts a thread pool
            return [_with_offsets(backend.encode(texts[0]))]
        if self._widths.apply:
            encodings = backend.encode_batch_fast(texts)
            return [TextTokens(np.array(encoding.ids, np.int32)) for encoding in encodings]
        return list(map(_with_offsets, backend.encode_batch(texts)))

    def located(
        self, text: str, tokens: TextTokens, spans: Sequence[tuple[int, int]]
    ) -> tuple[NDArray[np.int32], list[tuple[int, int]]]:
        """The model's ids for `text`, and the range of tokens that touch each span of it."""
        ids, encoding = self.ids(tokens), tokens.encoding
        if encoding is None:
            if (ranges := self._widths.token_ranges(text, tokens.own, spans)) is not None:
                return ids, ranges
            encoding = self._backend.encode(text)
        offsets = encoding.offsets
        firsts = [bisect_right(offsets, start, key=itemgetter(1)) for start, _ in spans]
        lasts = [bisect_left(offsets, end, key=itemgetter(0)) for _, end in spans]
        return ids, list(zip(firsts, lasts, strict=True))

    def ids(self, tokens: TextTokens) -> NDArray[np.int32]:
        """The model's ids for a result of `tokenize`."""
        ids = self._real_ids.take(tokens.own)
        if len(ids) and ids[at := ids.argmin()] < 0:
            token = self._backend.id_to_token(tokens.own[at])
            raise BadRecordError(
                "control token in text",
                f"this tokenizer cannot spell {token!r} as ordinary text; "
                "remove it, or name it in allow_special_tokens",
            )
        return ids

    def agrees(self, backend: Tokenizer, rendering: str) -> bool:
        """Whether a rendering gets the original's ids, and each control token its own spelling."""
        found = self._real_ids[self.tokenize([self.respell(rendering)])[0].own].tolist()
        normalizer = backend.normalizer
        erased = normalizer is not None and SLOT not in normalizer.normalize_str(SLOT)
        exposed = any(token.normalized for token in backend.get_added_tokens_decoder().values())
        same = found == backend.encode(rendering, add_special_tokens=False).ids
        return bool(same) and not (erased and exposed)

    def _respelled(self, token: AddedToken) -> AddedToken:
        return AddedToken(
            self._stand_in[token.content[0]] + token.content[1:],
            single_word=token.single_word,
            lstrip=token.lstrip,
            rstrip=token.rstrip,
            normalized=token.normalized,
        )

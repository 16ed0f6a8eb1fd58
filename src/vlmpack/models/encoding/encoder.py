"""Conversations and image layouts to token ids and labels."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from tokenizers import Encoding

from vlmpack.errors import BadRecordError, SettingsError, UnsupportedModelError
from vlmpack.models.encoding.chat_template import CharRange, ChatTemplate, Message
from vlmpack.models.encoding.control_tokens import GuardedTokenizer
from vlmpack.models.encoding.encoded import Encoded
from vlmpack.models.encoding.image_layout import ImageLayout
from vlmpack.models.memo import Memo
from vlmpack.models.options import EncodeOptions
from vlmpack.sample import Sample, Turn


class MarkedText(NamedTuple):
    """A respelled rendering. `marks` sets the characters' loss, a later mark over an earlier."""

    text: str
    marks: list[tuple[CharRange, bool]]
    layouts: Sequence[ImageLayout]


class Encoder:
    """Follows `processor.apply_chat_template` if `as_processor`, else the tokenizer's method."""

    def __init__(
        self,
        tokenizer: Any,
        options: EncodeOptions,
        *,
        template: str,
        placeholder: str,
        image_token: str,
        as_processor: bool,
    ) -> None:
        backend = tokenizer.backend_tokenizer
        added = {token.content: token for token in backend.get_added_tokens_decoder().values()}
        image_tokens = {placeholder, image_token} - {""}
        if missing := image_tokens - set(added):
            raise UnsupportedModelError(
                f"the tokenizer has no token {min(missing)!r}, which the processor writes for "
                "images; add it with tokenizer.add_special_tokens"
            )
        self.template = ChatTemplate(
            template,
            variables=tokenizer.special_tokens_map,
            added_tokens=added,
            placeholder=placeholder,
            takes_parts=as_processor,
        )
        control = {text for text, token in added.items() if token.special and text.strip()}
        control |= set(tokenizer.all_special_tokens) & set(added)
        control |= image_tokens | self.template.framing
        for token in options.allow_special_tokens:
            if token in image_tokens or token not in added:
                reason = "stands for an image" if token in image_tokens else "is not a token"
                raise SettingsError(f"allow_special_tokens: {token!r} {reason}; take it out")
        self._tokenizer = GuardedTokenizer(tokenizer, control, options.allow_special_tokens)
        if not self._tokenizer.agrees(backend, self.template.example):
            raise UnsupportedModelError(
                "this tokenizer's normalizer removes private-use characters, which vlmpack needs "
                "to keep text from becoming control tokens; mark its special tokens as "
                "normalized=False"
            )
        self._train_on = options.train_on
        self._placeholder, self._image_token = placeholder, image_token
        self.image_token_id = backend.token_to_id(image_token) if image_token else None
        self._bos = self._tokenizer.respell(tokenizer.bos_token or "")
        self._frame = _frame_of(backend, self.template.example) if as_processor else ([], [])
        self._outlines: Memo[ImageLayout, str] = Memo()
        self._tiles: Memo[ImageLayout, NDArray[np.int32]] = Memo()
        self._alone: Memo[ImageLayout, Encoded] = Memo()

    def draft(self, sample: Sample, layouts: Sequence[ImageLayout]) -> MarkedText:
        text, answers = self.template.render([self._message(turn) for turn in sample.turns])
        marks = self._marks(sample.turns, answers, len(text))
        pieces = text.split(self._placeholder) if self._placeholder else [text]
        if len(pieces) - 1 != len(layouts):
            raise BadRecordError(
                "image dropped by the chat template",
                f"the template wrote {len(pieces) - 1} {self._placeholder} for {len(layouts)} "
                "images; most templates take images in user turns only",
            )
        pieces = [self._tokenizer.respell(piece) for piece in pieces]
        text = pieces[0]
        for layout, piece in zip(layouts, pieces[1:], strict=True):
            start, written = len(text), self._outline(layout)
            growth = len(written) - len(self._placeholder)
            marks = [
                ((a + growth * (a > start), b + growth * (b > start)), on) for (a, b), on in marks
            ]
            if self._train_on != "all" and any(a <= start < b for (a, b), _ in marks):
                marks.append(((start, start + len(written)), False))
            text += written + piece
        return MarkedText(text, marks, layouts)

    def finish(self, drafts: Sequence[MarkedText]) -> list[Encoded | BadRecordError]:
        results: list[Encoded | BadRecordError] = []
        encodings = self._tokenizer.tokenize([draft.text for draft in drafts])
        for draft, encoding in zip(drafts, encodings, strict=True):
            try:
                results.append(self._labelled(draft, encoding))
            except BadRecordError as error:
                results.append(error)
        return results

    def image_alone(self, layout: ImageLayout) -> Encoded:
        """An image's tokens with no conversation around them, and no loss."""

        def compute() -> Encoded:
            text = self._tokenizer.respell(layout.text(self._image_token))
            ids = self._tokenizer.ids(self._tokenizer.tokenize([text])[0])
            return self._encoded(ids, np.zeros(len(ids), np.bool_), [layout])

        return self._alone.get(layout, compute)

    def matches(self, encoded: Encoded, layouts: Sequence[ImageLayout]) -> bool:
        """Whether `encoded` was made for images of these layouts, tile arrangement included."""
        places = np.flatnonzero(encoded.ids == self.image_token_id).tolist()
        runs = [run for layout in layouts for run in layout.runs]
        tiles = sum(layout.tiles for layout in layouts)
        if encoded.repeats[places].tolist() != runs or encoded.images != tiles:
            return False
        for layout in layouts:
            count = len(layout.runs)
            found = encoded.ids[places[0] : places[count - 1] + 1]
            if count > 1 and not np.array_equal(found, self._tile_ids(layout)):
                return False
            places = places[count:]
        return True

    def _outline(self, layout: ImageLayout) -> str:
        """An image's text with one image token in place of all from the first to the last.

        What lies between two added tokens never depends on the sample, so it is tokenised once.
        """

        def compute() -> str:
            token, text = self._image_token, layout.text(self._image_token)
            outline = text.partition(token)[0] + token + text.rpartition(token)[2]
            return self._tokenizer.respell(outline)

        return self._outlines.get(layout, compute)

    def _tile_ids(self, layout: ImageLayout) -> NDArray[np.int32]:
        """An image's ids from its first image token to its last."""

        def compute() -> NDArray[np.int32]:
            ids = self.image_alone(layout).ids
            first, last = np.flatnonzero(ids == self.image_token_id)[[0, -1]]
            return ids[first : last + 1]

        return self._tiles.get(layout, compute)

    def _message(self, turn: Turn) -> Message:
        parts = turn.parts or ("",)
        texts = iter(self._tokenizer.escape([part for part in parts if isinstance(part, str)]))
        return Message(turn.role, tuple(next(texts) if isinstance(p, str) else None for p in parts))

    def _marks(
        self, turns: Sequence[Turn], answers: dict[int, CharRange], length: int
    ) -> list[tuple[CharRange, bool]]:
        if self._train_on == "all":
            muted = [(span, False) for turn, span in answers.items() if not turns[turn].trainable]
            return [((0, length), True), *muted]
        chosen = sorted(answers)[-1:] if self._train_on == "last" else sorted(answers)
        chosen = [turn for turn in chosen if turns[turn].trainable]
        if not any(turns[turn].text.strip() for turn in chosen):
            raise self._nothing_to_train_on()
        return [(answers[turn], True) for turn in chosen]

    def _labelled(self, draft: MarkedText, encoding: Encoding) -> Encoded:
        ids = self._tokenizer.ids(encoding)
        trained = np.zeros(len(ids), np.bool_)
        offsets = encoding.offsets
        for (start, end), on in draft.marks:
            first = bisect_right(offsets, start, key=itemgetter(1))
            trained[first : bisect_left(offsets, end, key=itemgetter(0))] = on
        ids, trained = self._with_tiles(ids, trained, draft.layouts)
        before, after = self._frame
        if (before or after) and not (self._bos and draft.text.startswith(self._bos)):
            ids = np.concatenate([before, ids, after]).astype(np.int32)
            trained = np.pad(trained, (len(before), len(after)))
        trained[:1] = False
        encoded = self._encoded(ids, trained, draft.layouts)
        if not encoded.trained.any():
            raise self._nothing_to_train_on()
        return encoded

    def _with_tiles(
        self, ids: NDArray[np.int32], trained: NDArray[np.bool_], layouts: Sequence[ImageLayout]
    ) -> tuple[NDArray[np.int32], NDArray[np.bool_]]:
        """Put back what `_outline` left out of each image."""
        if all(len(layout.runs) == 1 for layout in layouts):
            return ids, trained
        places = self._places(ids, len(layouts))
        pieces, start, widths = [], 0, np.ones(len(ids), np.intp)
        for place, layout in zip(places.tolist(), layouts, strict=True):
            tiles = self._tile_ids(layout)
            pieces += [ids[start:place], tiles]
            start, widths[place] = place + 1, len(tiles)
        return np.concatenate([*pieces, ids[start:]]), trained.repeat(widths)

    def _places(self, ids: NDArray[np.int32], expected: int) -> NDArray[np.intp]:
        places = np.flatnonzero(ids == self.image_token_id)
        if len(places) != expected:
            raise BadRecordError(
                "image tokens out of place",
                f"the rendering holds {len(places)} runs of {self._image_token} where the "
                f"images need {expected}; the chat template doesn't fit this processor",
            )
        return places

    def _encoded(
        self, ids: NDArray[np.int32], trained: NDArray[np.bool_], layouts: Sequence[ImageLayout]
    ) -> Encoded:
        runs = [run for layout in layouts for run in layout.runs]
        repeats = np.ones(len(ids), np.int32)
        if self.image_token_id is not None:
            places = self._places(ids, len(runs))
            repeats[places] = runs
            trained[places] = False
        tiles = sum(layout.tiles for layout in layouts)
        return Encoded(
            ids=ids, repeats=repeats, trained=trained, images=tiles, image_tokens=sum(runs)
        )

    def _nothing_to_train_on(self) -> BadRecordError:
        return BadRecordError(
            "nothing to train on",
            f"with train_on={self._train_on!r} no answer is left that has text and has its loss "
            "switched on; add an answer, or use train_on='all'",
        )


def _frame_of(backend: Any, text: str) -> tuple[list[int], list[int]]:
    """The ids that the tokenizer puts before and after a text."""
    encoding = backend.encode(text)
    inside = [at for at, sequence in enumerate(encoding.sequence_ids) if sequence is not None]
    return encoding.ids[: inside[0]], encoding.ids[inside[-1] + 1 :]

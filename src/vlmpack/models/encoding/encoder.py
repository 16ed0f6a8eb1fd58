"""Conversations and media layouts to token ids and loss weights."""

import re
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from vlmpack.errors import BadRecordError, SettingsError, UnsupportedModelError
from vlmpack.memo import Memo
from vlmpack.models.adapters import MediaAdapter
from vlmpack.models.encoding.chat_template import ChatTemplate
from vlmpack.models.encoding.control_tokens import GuardedTokenizer, TextTokens, any_of
from vlmpack.models.encoding.drafts import Drafter, Marks, texts_changed
from vlmpack.models.encoding.encoded import Encoded
from vlmpack.models.encoding.image_layout import ImageLayout, totals_of
from vlmpack.models.encoding.prefixes import MediaSpan
from vlmpack.models.encoding.typed_tokens import TypedTokens
from vlmpack.models.options import EncodeOptions
from vlmpack.notices import Notice
from vlmpack.sample import IMAGE, Sample

_MOST_MEDIA_TOKENS = 1 << 26  # far over any row, and far under what the index can count
_ONE = np.ones(1, np.int32)
_BATCH_CHARACTERS = 1 << 18  # the tokenizer takes about 150 bytes of memory for each


class MarkedText(NamedTuple):
    """Text for the tokenizer. `marks` gives characters a loss weight, and the last mark wins."""

    text: str
    marks: Marks
    layouts: Sequence[ImageLayout]
    is_document: bool = False


class Encoder:
    """Follows `processor.apply_chat_template` if `as_processor`, else the tokenizer's method."""

    def __init__(
        self,
        tokenizer: Any,
        options: EncodeOptions,
        *,
        template: str,
        adapters: Mapping[str, MediaAdapter],
        as_processor: bool,
        video_template: str | None = None,
    ) -> None:
        backend = tokenizer.backend_tokenizer
        added = {token.content: token for token in backend.get_added_tokens_decoder().values()}
        self._tokens = {kind: each.token for kind, each in adapters.items() if each.token}
        self._placeholders = {kind: each.placeholder for kind, each in adapters.items()}
        # A video's placeholder may be plain text, which the processor replaces before tokenising.
        media_tokens = {*self._tokens.values(), self._placeholders[IMAGE]} - {""}
        media_tokens |= added.keys() & self._placeholders.values()
        if missing := media_tokens - set(added):
            raise UnsupportedModelError(
                f"the tokenizer has no token {min(missing)!r}, which the processor writes for "
                "images; add it with tokenizer.add_special_tokens"
            )
        make_template = partial(
            _template,
            tokenizer.special_tokens_map,
            added_tokens=list(added),
            placeholders=self._placeholders,
            takes_parts=as_processor,
            add_stop_tokens=options.add_stop_tokens,
        )
        self.drafter = Drafter(
            make_template,
            (template, video_template or template),
            options,
            tokenizer.eos_token or "",
        )
        self.template = self.drafter.template
        control = {text for text, token in added.items() if token.special and text.strip()}
        control |= set(tokenizer.all_special_tokens) & set(added)
        control |= media_tokens | self.template.framing
        for token in options.allow_special_tokens:
            if token in media_tokens or token not in added:
                reason = "stands for an image" if token in media_tokens else "is not a token"
                raise SettingsError(f"allow_special_tokens: {token!r} {reason}; take it out")
        self._tokenizer = GuardedTokenizer(tokenizer, control, options.allow_special_tokens)
        if not self._tokenizer.agrees(backend, self.template.example):
            raise UnsupportedModelError(
                "this tokenizer's normalizer removes private-use characters, which vlmpack needs "
                "to keep text from becoming control tokens; mark its special tokens as "
                "normalized=False"
            )
        self._train_on = options.train_on
        roles = (tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token, tokenizer.unk_token)
        reserved = {*media_tokens, *roles, self.template.stops.token or ""}
        self._typed = TypedTokens(control, reserved, f"{template} {self.template.example}")
        self._any_placeholder = re.compile(any_of(filter(None, self._placeholders.values())))
        self._image_placeholder = re.compile(any_of(filter(None, [self._placeholders[IMAGE]])))
        self.token_ids = {kind: backend.token_to_id(token) for kind, token in self._tokens.items()}
        self._bos = self._tokenizer.respell(tokenizer.bos_token or "")
        frame = _frame_of(backend, self.template.example)
        self._frame = frame if as_processor else ([], [])
        self._document_frame = frame[0], list[int]()
        self._outlines: Memo[ImageLayout, str] = Memo()
        self._tiles: Memo[ImageLayout, NDArray[np.int32]] = Memo()
        self._alone: Memo[ImageLayout, Encoded] = Memo()

    def escaped(self, side: Sample, notation: str) -> Sample:
        """With its control tokens as text, but for the model's own markup, as in box `notation`."""
        if self._is_plain(side):
            return side

        def escape(texts: Sequence[str], role: str) -> Sequence[str]:
            found = self._tokenizer.spelt_out("".join(texts))
            return self._tokenizer.escape(texts, self._typed.kept(found, role, notation))

        return texts_changed(side, escape)

    def draft(self, branch: Sample, layouts: Sequence[ImageLayout]) -> MarkedText:
        """The text for a branch that is `escaped`."""
        text, marks = self.drafter.marked(branch)
        kinds = sorted({IMAGE, *(layout.kind for layout in layouts)})
        pattern = self._any_placeholder if kinds[1:] else self._image_placeholder
        pieces = pattern.split(text)
        expected = [self._placeholders[layout.kind] for layout in layouts]
        if (found := pattern.findall(text)) != expected:
            if sorted(found) != sorted(expected):
                placeholders = " or ".join(self._placeholders[kind] for kind in kinds)
                raise BadRecordError(
                    "image dropped by the chat template",
                    f"the template wrote {len(found)} {placeholders} for {len(layouts)} "
                    f"{'s and '.join(kinds)}s; most templates take them in user turns only",
                )
            raise BadRecordError(
                "media reordered by the chat template",
                "the template writes a turn's media in another order than the record; put the "
                "images first",
            )
        pieces = [self._tokenizer.respell(piece) for piece in pieces]
        if not layouts:
            return MarkedText(pieces[0], marks, layouts, branch.is_document)
        outlines = list(map(self._outline, layouts))
        lengths = (len(piece) + len(own) for piece, own in zip(pieces, expected, strict=False))
        places = [end - len(own) for end, own in zip(accumulate(lengths), expected, strict=True)]
        growths = (len(new) - len(old) for new, old in zip(outlines, expected, strict=True))
        growth = [0, *accumulate(growths)]
        moved, inside = Marks(), list[int]()
        for (start, end), weight in marks:
            first, last = bisect_left(places, start), bisect_left(places, end)
            moved.append(((start + growth[first], end + growth[last]), weight))
            inside += range(first, last) if self._train_on != "all" else ()
        for at in inside:  # the tokens around an image have no loss either
            start = places[at] + growth[at]
            moved.append(((start, start + len(outlines[at])), 0))
        text = pieces[0] + "".join(map(str.__add__, outlines, pieces[1:]))
        return MarkedText(text, moved, layouts, branch.is_document)

    def notices(self, sample: Sample, notation: str) -> list[Notice]:
        """With one for each control token in the sample's text that is encoded as characters."""
        notices = self.drafter.notices(sample)
        if self._is_plain(sample):
            return notices
        spelt_out: list[tuple[str, str]] = []

        def look(texts: Sequence[str], role: str) -> Sequence[str]:
            found = self._tokenizer.spelt_out("".join(texts))
            kept = self._typed.kept(found, role, notation)
            spelt_out.extend((token, role) for token in found if token not in kept)
            return texts

        for side in self.drafter.sides(sample):
            texts_changed(side, look)
        return notices + self._typed.notices(dict.fromkeys(spelt_out))

    def finish(self, drafts: Sequence[MarkedText]) -> list[Encoded | BadRecordError]:
        results: list[Encoded | BadRecordError] = []
        for batch in _batches(drafts):
            tokenized = self._tokenizer.tokenize([draft.text for draft in batch])
            for draft, tokens in zip(batch, tokenized, strict=True):
                try:
                    results.append(self._labelled(draft, tokens))
                except BadRecordError as error:
                    results.append(error.at(""))  # a copy, whose traceback keeps no tokens
        return results

    def media_alone(self, layout: ImageLayout) -> Encoded:
        """A part's tokens with no conversation around them, and no loss."""

        def compute() -> Encoded:
            text = self._tokenizer.respell(layout.text(self._tokens[layout.kind]))
            ids = self._tokenizer.ids(self._tokenizer.tokenize([text])[0])
            return self._encoded(ids, np.zeros(len(ids), np.float32), [layout])

        return self._alone.get(layout, compute)

    def matches(self, encoded: Encoded, layouts: Sequence[ImageLayout]) -> bool:
        """Whether `encoded` was made for media of these layouts, tile arrangement included."""
        places = self._media_places(encoded.ids).tolist()
        runs = [run for layout in layouts for run in layout.runs]
        tiles, first = sum(layout.tiles for layout in layouts), 0
        if encoded.repeats[places].tolist() != runs or encoded.images != tiles:
            return False
        for layout in layouts:
            count = len(layout.runs)
            found = encoded.ids[places[first] : places[first + count - 1] + 1]
            if found[0] != self.token_ids[layout.kind]:
                return False
            if count > 1 and not np.array_equal(found, self._tile_ids(layout)):
                return False
            first += count
        return True

    def media_spans(self, encoded: Encoded, layouts: Sequence[ImageLayout]) -> list[MediaSpan]:
        """Where the media of these layouts lie in `encoded`, which was made for them."""
        places = self._media_places(encoded.ids).tolist() if layouts else []
        edges = pairwise([0, *accumulate(len(layout.runs) for layout in layouts)])
        return [
            MediaSpan(places[first], places[end - 1] + 1, layout)
            for (first, end), layout in zip(edges, layouts, strict=True)
        ]

    def laid_out_again(
        self, encoded: Encoded, old: Sequence[ImageLayout], new: Sequence[ImageLayout]
    ) -> Encoded | None:
        """The tokens for other layouts, or None unless each takes the room that the old one did."""
        arrays: list[Any] = [encoded.ids, encoded.repeats, encoded.weights]
        for span, layout in reversed(list(zip(self.media_spans(encoded, old), new, strict=True))):
            was, alone = self.media_alone(span.layout), self.media_alone(layout)
            sizes = [(each.tokens, each.images, each.image_tokens) for each in (was, alone)]
            if sizes[0] != sizes[1]:
                return None
            places = self._media_places(alone.ids)
            first, last = places[[0, -1]]
            # The text between tiles keeps its loss, which it has with train_on="all".
            weights = np.full_like(alone.weights, encoded.weights[span.start : span.end].max())
            weights[places] = 0
            arrays = [
                np.concatenate([whole[: span.start], part[first : last + 1], whole[span.end :]])
                for whole, part in zip(arrays, (alone.ids, alone.repeats, weights), strict=True)
            ]
        ids, repeats, weights = arrays
        return replace(encoded, ids=ids, repeats=repeats, scored=weights != 0, weights=weights)

    def _outline(self, layout: ImageLayout) -> str:
        """A layout's text, with all from its first media token to its last cut down to one token.

        The cut text is the same in every sample, so `_tile_ids` tokenises it only once.
        """

        def compute() -> str:
            token = self._tokens[layout.kind]
            text = layout.text(token)
            outline = text.partition(token)[0] + token + text.rpartition(token)[2]
            return self._tokenizer.respell(outline)

        return self._outlines.get(layout, compute)

    def _tile_ids(self, layout: ImageLayout) -> NDArray[np.int32]:
        """A layout's ids from its first media token to its last."""

        def compute() -> NDArray[np.int32]:
            ids = self.media_alone(layout).ids
            first, last = self._media_places(ids)[[0, -1]]
            return ids[first : last + 1]

        return self._tiles.get(layout, compute)

    def _is_plain(self, sample: Sample) -> bool:
        """Whether no text needs escaping. One search of them all is quicker than one of each."""
        return self._tokenizer.is_plain("".join(sample.texts))

    def _labelled(self, draft: MarkedText, tokens: TextTokens) -> Encoded:
        spans = [span for span, _ in draft.marks]
        ids, ranges = self._tokenizer.located(draft.text, tokens, spans)
        weights = np.zeros(len(ids), np.float32)
        for (first, last), (_, weight) in zip(ranges, draft.marks, strict=True):
            weights[first:last] = weight
        ids, weights = self._with_tiles(ids, weights, draft.layouts)
        before, after = self._document_frame if draft.is_document else self._frame
        if (before or after) and not (self._bos and draft.text.startswith(self._bos)):
            ids = np.concatenate([before, ids, after]).astype(np.int32)
            weights = np.pad(weights, (len(before), len(after)))
        weights[:1] = 0
        encoded = self._encoded(ids, weights, draft.layouts)
        if not np.count_nonzero(weights):
            raise self.drafter.nothing_to_train_on()
        return encoded

    def _with_tiles(
        self, ids: NDArray[np.int32], weights: NDArray[np.float32], layouts: Sequence[ImageLayout]
    ) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
        """Put back what `_outline` left out of each layout."""
        if all(len(layout.runs) == 1 for layout in layouts):
            return ids, weights
        places = self._places(ids, len(layouts))
        id_pieces, weight_pieces, start = [], [], 0
        for place, layout in zip(places.tolist(), layouts, strict=True):
            tiles = self._tile_ids(layout)
            id_pieces += [ids[start:place], tiles]
            weight_pieces += [weights[start:place], weights[place : place + 1].repeat(len(tiles))]
            start = place + 1
        ids = np.concatenate([*id_pieces, ids[start:]])
        return ids, np.concatenate([*weight_pieces, weights[start:]])

    def _media_places(self, ids: NDArray[np.int32]) -> NDArray[np.intp]:
        is_media = [ids == token_id for token_id in self.token_ids.values()] or [ids < 0]
        found: NDArray[np.bool_] = reduce(np.logical_or, is_media)
        return found.nonzero()[0]

    def _places(self, ids: NDArray[np.int32], expected: int) -> NDArray[np.intp]:
        places = self._media_places(ids)
        if len(places) != expected:
            tokens = " or ".join(dict.fromkeys(self._tokens.values()))
            raise BadRecordError(
                "image tokens out of place",
                f"the rendering holds {len(places)} runs of {tokens} where the "
                f"images need {expected}; the chat template doesn't fit this processor",
            )
        return places

    def _encoded(
        self, ids: NDArray[np.int32], weights: NDArray[np.float32], layouts: Sequence[ImageLayout]
    ) -> Encoded:
        runs = [run for layout in layouts for run in layout.runs]
        if sum(runs) > _MOST_MEDIA_TOKENS:
            raise BadRecordError(
                "too many image tokens",
                f"its media would take over {_MOST_MEDIA_TOKENS:,} tokens; lower min_pixels or "
                "video_min_pixels, or give it fewer frames",
            )
        repeats = _ONE.repeat(len(ids))
        if self.token_ids:
            places = self._places(ids, len(runs))
            repeats[places] = runs
            weights[places] = 0
        return Encoded(
            ids=ids, repeats=repeats, scored=weights != 0, weights=weights, **totals_of(layouts)
        )


def _template(
    tokens: dict[str, Any], source: str, more: dict[str, Any], **how: Any
) -> ChatTemplate:
    return ChatTemplate(source, variables=tokens | more, **how)


def _batches(drafts: Sequence[MarkedText]) -> Iterator[list[MarkedText]]:
    """Runs of texts that are short enough to tokenise at once. A longer text is alone."""
    batch: list[MarkedText] = []
    length = 0
    for draft in drafts:
        length += len(draft.text)
        if batch and length > _BATCH_CHARACTERS:
            yield batch
            batch, length = [], len(draft.text)
        batch.append(draft)
    if batch:
        yield batch


def _frame_of(backend: Any, text: str) -> tuple[list[int], list[int]]:
    """The ids that the tokenizer puts before and after a text."""
    encoding = backend.encode(text)
    inside = [at for at, sequence in enumerate(encoding.sequence_ids) if sequence is not None]
    return encoding.ids[: inside[0]], encoding.ids[inside[-1] + 1 :]

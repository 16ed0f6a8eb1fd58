"""From samples to tokens: their images' settings, their boxes and their branches."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from vlmpack.errors import BadRecordError
from vlmpack.memo import Memo
from vlmpack.models.encoding import boxes
from vlmpack.models.encoding.branching import TurnBranch
from vlmpack.models.encoding.encoded import Encoded, Item
from vlmpack.models.encoding.encoder import Encoder, MarkedText
from vlmpack.models.encoding.given import as_runs, encode_given
from vlmpack.models.encoding.grafts import Shoot, grafted
from vlmpack.models.encoding.image_layout import ImageLayout, Picture, Pixels, size_of
from vlmpack.models.encoding.prefixes import (
    MediaSpan,
    as_one_sample,
    branches_of,
    cut_points,
    exact_prefixes,
    join_samples,
)
from vlmpack.models.fingerprint import digest
from vlmpack.notices import Notice
from vlmpack.planning.prefix_groups import Prefixes
from vlmpack.sample import Box, ImageSize, MediaRef, MediaSize, Sample, Tokens, media_numbering

if TYPE_CHECKING:
    from vlmpack.models.family import Family

_THOUGHT = re.compile(
    r"(?:<think>|<\|channel>thought|\[THINK\]|<\|channel\|>analysis<\|message\|>)?(.*?)"
    r"(?:</think>|<channel\|>|\[/THINK\]"
    r"|(?:<\|end\|><\|start\|>assistant)?<\|channel\|>final<\|message\|>)(.*)",
    re.DOTALL,
)


class _Draft(NamedTuple):
    text: MarkedText
    media: Sequence[int]  # their numbers in the whole sample
    is_rejected: bool
    joint: tuple[int, int] = (0, 0)  # as in `TurnBranch`
    joint_token: str = ""


class DecodedPart(NamedTuple):
    """A part's pixels and its size as it is stored. `family` and `key` are as in `Picture`."""

    kind: str
    pixels: Pixels
    size: Any
    family: Any = None
    key: int | None = None


class SampleEncoder:
    """Everything that needs a family's tokenizer. It needs no pixels, only their sizes."""

    def __init__(self, family: "Family", template: str, *, as_processor: bool) -> None:
        self._family, self._options, self._tokenizer = family, family.options, family.tokenizer
        self._encoder = Encoder(
            family.tokenizer,
            family.options,
            template=template,
            adapters=family.media_adapters(),
            as_processor=as_processor,
            video_template=family.video_template(),
        )
        self.template, self.token_ids = self._encoder.template, self._encoder.token_ids
        self._checked_kinds: set[str] = set()
        self._dummies: Memo[str, Item] = Memo()
        tokenizer = family.tokenizer
        special = [tokenizer.special_tokens_map, sorted(tokenizer.all_special_tokens)]
        self.tokenizer_digest = digest([tokenizer.backend_tokenizer.to_str(), special])

    def encode(
        self, samples: Sequence[Sample], sizes: Sequence[Sequence[MediaSize]]
    ) -> list[Encoded | BadRecordError]:
        """Tokens and weights from text and media sizes. A bad record's error is returned."""
        for kind in {part.kind for each in samples for part in each.media}:
            self.check_media(kind)
        if any(sample.tokenize for sample in samples):
            return list(map(self._given, samples, sizes))
        return self.encode_unchecked(samples, sizes)

    def check_media(self, kind: str) -> None:
        """The family's check, once for each kind."""
        if kind not in self._checked_kinds:
            self._family.check_media(kind)
            self._checked_kinds.add(kind)

    def given(self, tokens: Tokens, layouts: Sequence[ImageLayout], *, has_text: bool) -> Encoded:
        """One sequence of ids from elsewhere, checked against its media's layouts."""
        return as_runs(self._encoder, tokens, layouts, has_text=has_text)

    def alone(self, layout: ImageLayout) -> Encoded:
        """A part's tokens with no conversation around them."""
        return self._encoder.media_alone(layout)

    def _given(self, sample: Sample, sizes: Sequence[MediaSize]) -> Encoded | BadRecordError:
        if sample.tokenize is None:
            return self.encode_unchecked([sample], [sizes])[0]
        try:
            layouts = self._layouts_of(sample.media, sizes)
            sequences = sample.tokenize(self._family, sizes, layouts)
            return encode_given(self._encoder, sequences, layouts, is_pair=bool(sample.rejected))
        except BadRecordError as error:
            return error.at("")  # a copy, whose traceback keeps no tokens

    def encode_unchecked(
        self, samples: Sequence[Sample], sizes: Sequence[Sequence[MediaSize]]
    ) -> list[Encoded | BadRecordError]:
        """For `Family.check_media` itself."""
        drafted: list[list[_Draft] | BadRecordError] = []
        for sample, sample_sizes in zip(map(self._family.arranged, samples), sizes, strict=True):
            try:
                drafted.append(self._drafts(sample, sample_sizes))
            except BadRecordError as error:
                drafted.append(error)
        texts = [draft.text for own in drafted if isinstance(own, list) for draft in own]
        finished = iter(self._encoder.finish(texts))
        return [
            self._joined(own, [next(finished) for _ in own]) if isinstance(own, list) else own
            for own in drafted
        ]

    def branch_samples(self, sample: Sample, sizes: Sequence[MediaSize]) -> list[Sample]:
        """The sequences that a sample is trained on. Usually it is just one."""
        drafter, found = self._encoder.drafter, list[Sample]()
        for side in drafter.sides(self.with_boxes(sample, sizes)):
            branches = drafter.branches(self._encoder.escaped(side, self._notation))
            whole = (TurnBranch(each.last, each.trained).of(side.turns) for each in branches)
            found += [replace(side, turns=turns) for turns in whole] or [side]
        return found

    @property
    def _notation(self) -> str:
        style = self._family.box_style
        return f"{style.box} {style.point} {style.ref}"

    def with_boxes(self, sample: Sample, sizes: Sequence[MediaSize]) -> Sample:
        """The sample with its boxes written as they are trained on."""
        rescale = bool(self._options.rescale_boxes) and boxes.has_json_boxes(sample)
        if sample.boxes or sample.refs or rescale:
            return boxes.with_boxes(
                sample, self._frames(sample, sizes), self._family.box_style, rescale
            )
        return sample

    def trained_boxes(self, sample: Sample, sizes: Sequence[MediaSize]) -> list[Box]:
        """The sample's boxes and points where the model takes them to be, in shares of a side."""
        frames, rescale = self._frames(sample, sizes), bool(self._options.rescale_boxes)
        return boxes.trained_boxes(sample, frames, rescale)

    def rendering(self, sample: Sample) -> str:
        """The chat template's text for one branch, with a placeholder for each media part."""
        return self._encoder.drafter.text(self._family.arranged(sample))

    @property
    def follows_template(self) -> bool:
        """Whether `rendering` is just what `apply_chat_template` writes."""
        return not (self._family.own_template or self.template.stops.added)

    @property
    def stop_token_ids(self) -> list[int]:
        """The tokens that end an answer."""
        stops = {self.template.stops.token, self._tokenizer.eos_token} - {None, ""}
        return sorted(self._tokenizer.convert_tokens_to_ids(list(stops)))

    def thought_and_text(
        self, answer: Sequence[int], stops: Collection[int] = ()
    ) -> tuple[str, str]:
        """An answer up to its stop token, with its reasoning apart if the template knows of that.

        Other control tokens, as around a box, stay in it.
        """
        stops, template = {*stops, *self.stop_token_ids}, self.template
        kept = list(takewhile(lambda token: token not in stops, answer))
        text = str(self._tokenizer.decode(kept, clean_up_tokenization_spaces=False)).strip()
        thinks = template.messages.reasoning_key or "</think>" in template.source
        found = _THOUGHT.fullmatch(text) if thinks else None
        return (found[1].strip(), found[2].strip()) if found else ("", text)

    def rest_of_prompt(self, ids: NDArray[np.int32], sample: Sample) -> list[int]:
        """The tokens of the generation prompt that are missing where `ids` end within it.

        In training, its end may be absent, or be one token with the answer's beginning.
        """
        template = self._encoder.drafter.template_for(sample)
        if not template.stops.first_token(template.prompt):
            return []
        prompt = self._tokenizer(template.prompt.lstrip(), add_special_tokens=False)["input_ids"]
        ends = (n for n in range(len(prompt), 0, -1) if ids[-n:].tolist() == prompt[:n])
        return list(prompt[next(ends, len(prompt)) :])

    def notices(self, sample: Sample, sizes: Sequence[MediaSize] = ()) -> list[Notice]:
        """What `encode` does with this sample's text that the user may not expect."""
        notices = self._encoder.notices(sample, self._notation)
        style = self._family.box_style
        is_open = sizes and style.is_native and self._options.rescale_boxes is None
        if is_open and boxes.has_json_boxes(sample):
            notices += boxes.doubts(sample, self._frames(sample, sizes), style)
        return notices

    def cut_points(
        self,
        encoded: Encoded,
        sample: Sample,
        sizes: Sequence[MediaSize],
        hashes: Sequence[int],
        most: int | None = None,
    ) -> list[int]:
        """Digests of a sample's beginnings, by which others that begin alike are found."""
        media, sizes = encoded.used(sample.media), encoded.used(sizes)
        layouts = self._layouts_of(media, sizes, encoded.media_counts)
        spans = self._encoder.media_spans(encoded, layouts)
        whole_prompt = self._family.has_two_way_prompt
        parts = zip(media, encoded.used(hashes), sizes, strict=True)
        contents = [part.pixels_hash(content, size) for part, content, size in parts]
        return cut_points(encoded, spans, contents, whole_prompt=whole_prompt, most=most)

    def beginnings(self, items: Sequence[Item]) -> Prefixes:
        """As `cut_points`, for plain items that will be joined with `shares_scored`."""
        samples = [self.branch_items(item)[0] for item in items]
        return exact_prefixes(samples, whole_prompt=self._family.has_two_way_prompt)

    def join(
        self, group: Sequence[tuple[int, Item]], *, shares_scored: bool = False
    ) -> list[tuple[list[int], Item]]:
        """A group's samples as trees, each with its ids."""
        if len(group) < 2:
            return [([sample_id], item) for sample_id, item in group]
        samples = [(sample_id, self.branch_items(item)) for sample_id, item in group]
        whole = self._family.has_two_way_prompt
        return list(join_samples(samples, whole_prompt=whole, shares_scored=shares_scored))

    def branch_items(self, item: Item) -> list[tuple[Item, list[MediaSpan]]]:
        """Each of one sample's branches by itself."""
        layouts = [part.layout for part in item.media]
        return branches_of(item, self._encoder.media_spans(item.encoded, layouts))

    def item(self, encoded: Encoded, media: Sequence[DecodedPart]) -> Item:
        """The tokens with the media that they were made for, each part with its layout."""
        pictures = self._pictures(media, encoded.media_counts)
        if not self._encoder.matches(encoded, [part.layout for part in pictures]):
            found = ", ".join(" x ".join(map(str, part.size)) for part in media) or "none"
            raise BadRecordError(
                "image size changed",
                f"the sample's tokens were made for images of other sizes than those loaded "
                f"({found}); index the data again, and keep image transforms from changing sizes",
            )
        return Item(encoded=encoded, media=pictures)

    def dummy(self, kind: str) -> Item:
        """The smallest part of a kind, with no text around it and no loss."""

        def make() -> Item:
            picture = self._family.media_adapters()[kind].dummy()
            return Item(encoded=self._encoder.media_alone(picture.layout), media=[picture])

        return self._dummies.get(kind, make)

    def with_pixels(self, item: Item, pixels: Sequence[Pixels]) -> Item | None:
        """The item with other pixels, or None if an image would take other tokens or tiles."""
        changed = []
        for part, own in zip(item.media, pixels, strict=True):
            size = part.stored_size if own.shape == part.pixels.shape else size_of(own)
            changed.append(DecodedPart(part.layout.kind, own, size, part.family))
        try:
            media = self._pictures(changed, item.encoded.media_counts)
        except BadRecordError:
            return None
        old, new = ([part.layout for part in each] for each in (item.media, media))
        encoded = (
            item.encoded if old == new else self._encoder.laid_out_again(item.encoded, old, new)
        )
        return None if encoded is None else Item(encoded=encoded, media=media)

    def _pictures(self, media: Sequence[DecodedPart], counts: Sequence[int]) -> list[Picture]:
        owners = [(part.kind, part.family or self._family) for part in media]
        layouts = _layouts(owners, [part.size for part in media], counts or [len(media)])
        return [
            Picture(pixels=pixels, layout=layout, family=family, key=key, stored_size=size)
            for (_, pixels, size, family, key), layout in zip(media, layouts, strict=True)
        ]

    def _drafts(self, sample: Sample, sizes: Sequence[MediaSize]) -> list[_Draft]:
        if sample.is_document and self._family.has_two_way_prompt:
            raise BadRecordError(
                "document for a two-way prompt", "this model needs a question and an answer"
            )
        media, encoder, drafts = sample.media, self._encoder, list[_Draft]()
        layouts = self._layouts_of(media, sizes) if not sample.rejected else []
        for side in encoder.drafter.sides(self.with_boxes(sample, sizes)):
            side = encoder.escaped(side, self._notation)
            branches = encoder.drafter.branches(side)
            if not sample.rejected and all(each.last + 1 == len(side.turns) for each in branches):
                return [_Draft(encoder.draft(side, layouts), (), False)]
            numbers_of, joint = media_numbering(media), encoder.drafter.template_for(side).joint
            every = range(len(side.turns))
            for branch in branches or [TurnBranch(every[-1], frozenset(every))]:
                own = replace(side, turns=branch.of(side.turns))
                parts = [part for turn in own.turns for part in turn.media]
                order = numbers_of(parts)
                if branch.skipped:
                    text = encoder.draft(own, [layouts[at] for at in order])
                else:
                    text = encoder.draft(own, self._layouts_of(parts, [sizes[at] for at in order]))
                is_rejected = bool(sample.rejected and drafts)  # a pair's chosen side comes first
                drafts.append(_Draft(text, order, is_rejected, branch.joint, joint))
        return drafts

    def _joined(self, drafts: Sequence[_Draft], results: list[Any]) -> Encoded | BadRecordError:
        for result in results:
            if isinstance(result, BadRecordError) or (len(results) == 1 and not drafts[0].media):
                return result  # type: ignore[no-any-return]
        branches = [
            (
                replace(encoded, rejected=(0,)) if draft.is_rejected else encoded,
                self._encoder.media_spans(encoded, draft.text.layouts),
                draft.media,
            )
            for draft, encoded in zip(drafts, results, strict=True)
        ]
        if joint := next((draft.joint_token for draft in drafts if draft.joint[0]), None):
            shoots = [Shoot(*own, each.joint) for own, each in zip(branches, drafts, strict=True)]
            return grafted(shoots, self._tokenizer.convert_tokens_to_ids(joint))
        return as_one_sample(branches, whole_prompt=self._family.has_two_way_prompt)

    def _frames(self, sample: Sample, sizes: Sequence[MediaSize]) -> list[boxes.Frame]:
        seen = [at for at, part in enumerate(sample.media) if part.kind in boxes.SEEN]
        own = [ImageSize(*sizes[at][:2]) for at in seen]
        if extent := self._family.box_style.extent:
            return [boxes.Frame(size, ImageSize(extent, extent)) for size in own]
        layouts = self._layouts_of(sample.media, sizes)
        return list(map(boxes.Frame, own, (self._family.size_as_seen(layouts[at]) for at in seen)))

    def _layouts_of(
        self, media: Sequence[MediaRef], sizes: Sequence[MediaSize], counts: Sequence[int] = ()
    ) -> list[ImageLayout]:
        owners = [(part.kind, self._family.with_settings(part.settings)) for part in media]
        return _layouts(owners, sizes, counts or [len(media)])


def _layouts(
    owners: Sequence[tuple[str, "Family"]], sizes: Sequence[MediaSize], counts: Sequence[int]
) -> list[ImageLayout]:
    if len(owners) == len(sizes) == len(counts) == counts[0] == 1:  # as in most samples
        return [owners[0][1].cached_layout(owners[0][0], tuple(sizes[0]), True)]
    layouts: list[ImageLayout] = []
    for count in counts:
        own = slice(len(layouts), len(layouts) + count)
        kinds = Counter(kind for kind, _ in owners[own])
        for (kind, family), size in zip(owners[own], sizes[own], strict=True):
            layouts.append(family.cached_layout(kind, tuple(size), kinds[kind] == 1))
    return layouts

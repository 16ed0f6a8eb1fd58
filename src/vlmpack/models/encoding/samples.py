"""From samples to tokens: their images' settings, their boxes and their branches."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np

from vlmpack.errors import BadRecordError
from vlmpack.memo import Memo
from vlmpack.models.adapters import MediaAdapter, adapted_layout
from vlmpack.models.encoding import boxes
from vlmpack.models.encoding.encoded import Encoded, Item
from vlmpack.models.encoding.encoder import Encoder, MarkedText
from vlmpack.models.encoding.image_layout import ImageLayout, Picture
from vlmpack.models.encoding.prefixes import (
    MediaSpan,
    as_one_sample,
    branches_of,
    cut_points,
    join_samples,
)
from vlmpack.models.options import EncodeOptions
from vlmpack.notices import Notice
from vlmpack.sample import Box, ImageSize, MediaRef, MediaSize, Sample, Settings

_NOT_RESCALED = Notice(
    "bbox_2d",
    "Answers hold bbox_2d or point_2d, which this model reads as pixels of the resized image. If "
    "they are pixels of the image as it is stored, pass rescale_boxes=True.",
)


class _Draft(NamedTuple):
    text: MarkedText
    media: Sequence[int]  # their numbers in the whole sample


class SampleEncoding:
    """The half of `Family` that needs no pixels, or only their sizes."""

    has_two_way_prompt = False  # whether every token of a prompt sees all the others
    box_style = boxes.BoxStyle()
    options: EncodeOptions
    tokenizer: Any
    _encoder: Encoder
    _layouts: Memo[tuple[Any, ...], ImageLayout]

    def media_adapters(self) -> dict[str, MediaAdapter]:
        raise NotImplementedError

    def with_settings(self, settings: Settings) -> Any:
        """The family for media that has settings of its own."""
        if settings:
            raise no_such_setting(settings[0][0], ())
        return self

    def size_as_seen(self, layout: ImageLayout) -> ImageSize:
        """An image's size as the model sees it, for a `box_style` that counts in those pixels."""
        raise NotImplementedError

    def encode(
        self, samples: Sequence[Sample], sizes: Sequence[Sequence[MediaSize]]
    ) -> list[Encoded | BadRecordError]:
        """Tokens and weights from text and media sizes. A bad record's error is returned."""
        drafted: list[list[_Draft] | BadRecordError] = []
        for sample, sample_sizes in zip(samples, sizes, strict=True):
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
        return self._encoder.drafter.branches(self.with_boxes(sample, sizes))

    def with_boxes(self, sample: Sample, sizes: Sequence[MediaSize]) -> Sample:
        """The sample with its boxes written as they are trained on."""
        rescale = self.options.rescale_boxes and boxes.has_json_boxes(sample)
        if sample.boxes or sample.refs or rescale:
            return boxes.with_boxes(sample, self._frames(sample, sizes), self.box_style, rescale)
        return sample

    def trained_boxes(self, sample: Sample, sizes: Sequence[MediaSize]) -> list[Box]:
        """The sample's boxes and points where the model takes them to be, in shares of a side."""
        return boxes.trained_boxes(sample, self._frames(sample, sizes), self.options.rescale_boxes)

    def rendering(self, sample: Sample) -> str:
        """The chat template's text for one branch, with a placeholder for each media part."""
        return self._encoder.drafter.text(sample)

    @property
    def stop_token_ids(self) -> list[int]:
        """The tokens that end an answer."""
        stops = {self._encoder.template.stops.token, self.tokenizer.eos_token} - {None, ""}
        return sorted(self.tokenizer.convert_tokens_to_ids(list(stops)))

    def text_of(self, answer: Sequence[int], stops: Collection[int] = ()) -> str:
        """An answer up to its stop token. Other control tokens, as around a box, stay in it."""
        stops = {*stops, *self.stop_token_ids}
        kept = list(takewhile(lambda token: token not in stops, answer))
        return str(self.tokenizer.decode(kept, clean_up_tokenization_spaces=False)).strip()

    def notices(self, sample: Sample, sizes: Sequence[MediaSize] = ()) -> list[Notice]:
        """What `encode` does with this sample's text that the user may not expect."""
        notices = self._encoder.notices(sample)
        may_be_off = sizes and self.box_style.extent is None and not self.options.rescale_boxes
        if may_be_off and boxes.has_json_boxes(sample):
            notices += [_NOT_RESCALED] * any(f.own != f.seen for f in self._frames(sample, sizes))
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
        spans, whole_prompt = self._encoder.media_spans(encoded, layouts), self.has_two_way_prompt
        parts = zip(media, encoded.used(hashes), sizes, strict=True)
        contents = [part.pixels_hash(content, size) for part, content, size in parts]
        return cut_points(encoded, spans, contents, whole_prompt=whole_prompt, most=most)

    def join(self, group: Sequence[tuple[int, Item]]) -> list[tuple[list[int], Item]]:
        """A group's samples as trees, each with its ids. Shared media must be the same objects."""
        if len(group) < 2:
            return [([sample_id], item) for sample_id, item in group]
        samples = [(sample_id, self.branch_items(item)) for sample_id, item in group]
        return list(join_samples(samples, whole_prompt=self.has_two_way_prompt))

    def branch_items(self, item: Item) -> list[tuple[Item, list[MediaSpan]]]:
        """Each of one sample's branches by itself."""
        layouts = [picture.layout for own in self.pictures(item) for picture in own]
        return branches_of(item, self._encoder.media_spans(item.encoded, layouts))

    def with_pixels(self, item: Item, pixels: Sequence[np.ndarray]) -> Item | None:
        """The item with other pixels, or None if an image would take other tokens or tiles."""
        media = [part._replace(pixels=own) for part, own in zip(item.media, pixels, strict=True)]
        changed = replace(item, media=media)
        try:
            old, new = self._layouts_in(item), self._layouts_in(changed)
        except BadRecordError:
            return None
        if old == new:
            return changed
        encoded = self._encoder.laid_out_again(item.encoded, old, new)
        return None if encoded is None else replace(changed, encoded=encoded)

    def pictures(self, item: Item) -> list[list[Picture]]:
        """An item's pictures, in one list for each sample or for the samples that share some."""
        if not (item.media or item.encoded.images or item.encoded.image_tokens):
            return []
        layouts = self._layouts_in(item)
        if not self._encoder.matches(item.encoded, layouts):
            found = ", ".join(" x ".join(map(str, size)) for size in self._sizes_in(item)) or "none"
            raise BadRecordError(
                "image size changed",
                f"the sample's tokens were made for images of other sizes than those loaded "
                f"({found}); index the data again, and keep image transforms from changing sizes",
            )
        pictures = (
            Picture(pixels=part.pixels, layout=layout, family=part.family)
            for part, layout in zip(item.media, layouts, strict=True)
        )
        return [[next(pictures) for _ in range(count)] for count in item.media_counts]

    def _drafts(self, sample: Sample, sizes: Sequence[MediaSize]) -> list[_Draft]:
        if sample.is_document and self.has_two_way_prompt:
            raise BadRecordError(
                "document for a two-way prompt", "this model needs a question and an answer"
            )
        media, style = sample.media, self.box_style
        own_tokens = f"{style.box} {style.ref}" if sample.boxes or sample.refs else ""
        drafts = []
        for branch in (branches := self.branch_samples(sample, sizes)):
            parts, order = media, list(range(len(media)))
            if len(branches) > 1 or len(branch.turns) < len(sample.turns):
                parts = [part for turn in branch.turns for part in turn.media]
                order = list(map(media.index, parts))
            layouts = self._layouts_of(
                parts, sizes if parts is media else [sizes[i] for i in order]
            )
            text = self._encoder.draft(branch, layouts, own_tokens)
            drafts.append(_Draft(text, () if parts is media else order))
        return drafts

    def _joined(self, drafts: Sequence[_Draft], results: list[Any]) -> Encoded | BadRecordError:
        for result in results:
            if isinstance(result, BadRecordError) or (len(results) == 1 and not drafts[0].media):
                return result  # type: ignore[no-any-return]
        branches = [
            (encoded, self._encoder.media_spans(encoded, draft.text.layouts), draft.media)
            for draft, encoded in zip(drafts, results, strict=True)
        ]
        return as_one_sample(branches, whole_prompt=self.has_two_way_prompt)

    def _frames(self, sample: Sample, sizes: Sequence[MediaSize]) -> list[boxes.Frame]:
        own = [ImageSize(size.width, size.height) for size in sizes]
        if extent := self.box_style.extent:
            return [boxes.Frame(size, ImageSize(extent, extent)) for size in own]
        return list(
            map(boxes.Frame, own, map(self.size_as_seen, self._layouts_of(sample.media, sizes)))
        )

    def _sizes_in(self, item: Item) -> list[MediaSize]:
        adapters = self.media_adapters()
        return [part.size or adapters[part.kind].size_of(part.pixels) for part in item.media]

    def _layouts_in(self, item: Item) -> list[ImageLayout]:
        owners = [(part.kind, part.family or self) for part in item.media]
        return _layouts(owners, self._sizes_in(item), item.media_counts)

    def _layouts_of(
        self, media: Sequence[MediaRef], sizes: Sequence[MediaSize], counts: Sequence[int] = ()
    ) -> list[ImageLayout]:
        owners = [(part.kind, self.with_settings(part.settings)) for part in media]
        return _layouts(owners, sizes, counts or [len(media)])

    def cached_layout(self, *key: Any) -> ImageLayout:
        """From a kind of media, its size, and whether its sample has no other."""
        return self._layouts.get(key, lambda: adapted_layout(self.media_adapters(), *key))


def _layouts(
    owners: Sequence[tuple[str, SampleEncoding]], sizes: Sequence[MediaSize], counts: Sequence[int]
) -> list[ImageLayout]:
    layouts: list[ImageLayout] = []
    for count in counts:
        own = slice(len(layouts), len(layouts) + count)
        kinds = [kind for kind, _ in owners[own]]
        for (kind, family), size in zip(owners[own], sizes[own], strict=True):
            layouts.append(family.cached_layout(kind, tuple(size), kinds.count(kind) == 1))
    return layouts


def no_such_setting(name: str, known: Sequence[str]) -> BadRecordError:
    return BadRecordError(
        "image setting not supported",
        f"this model has no {name} for a source or a record (it has {', '.join(known) or 'none'}); "
        f"leave the option out, or pass ignore_fields=[{name!r}] if records set it",
    )

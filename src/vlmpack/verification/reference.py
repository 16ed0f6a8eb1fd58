"""Each sample of a batch by itself, as the processor makes it, with no help from packing.

It has no `position_ids`, so the model makes its own positions and mask. Once its pixels have been
compared, it takes the batch's, so that fast resizing does not loosen the test of logits. What the
processor cannot make, such as a sample that was cut, is compared with vlmpack's own row for it.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from PIL import Image

from vlmpack.batch import Batch, sample_places
from vlmpack.data.dataset import Dataset
from vlmpack.data.reading import read_item
from vlmpack.models import Family
from vlmpack.models.collator import Collator
from vlmpack.models.encoding.anchors import has_thought
from vlmpack.models.encoding.encoded import Item
from vlmpack.models.encoding.image_layout import Picture
from vlmpack.models.families.video import video_call
from vlmpack.models.row_tensors import FRACTIONS
from vlmpack.packed_rows import PACKED_ROWS
from vlmpack.sample import AUDIO, IMAGE, VIDEO, Sample
from vlmpack.sources import ReadOptions
from vlmpack.sources.media.videos import decode_frames

ModelInputs = Mapping[str, Any]
PIXEL_KEYS = ("pixel_values", "pixel_values_videos")
FEATURES = "input_features"
_FOR_PACKING = ("position_ids", FRACTIONS, "labels", "use_cache", "num_items_in_batch", PACKED_ROWS)


@dataclass(frozen=True, eq=False, kw_only=True)
class BatchSample:
    """A sample's place in a batch, and the model's arguments for it alone.

    `alone` has no positions, so the model makes its own. It is the processor's output, unless
    `without_processor` says why that is unavailable. `unpacked` is vlmpack's own output for the
    sample in a row by itself. `conversation` is None where the record is not what was encoded.
    `places` are its tokens' in the row. Under each name, its first `shared_pixels` values are
    those of the sample before it. Of audio's features, that counts whole clips or windows.
    """

    id: int
    row: int
    is_rejected: bool
    places: torch.Tensor
    shared_pixels: Mapping[str, int]
    alone: ModelInputs
    unpacked: ModelInputs
    conversation: Sample | None
    without_processor: str | None

    def part_of(self, per_token: torch.Tensor) -> torch.Tensor:
        """This sample's part of a tensor whose last two axes are rows and length."""
        return per_token[..., self.row if per_token.shape[-2] > 1 else 0, self.places]


def samples_of(batch: Batch, data: Dataset) -> Iterator[BatchSample]:
    """A sample with several branches counts as one for each."""
    for row, (ids, leaves) in enumerate(zip(batch.sample_ids, batch.leaves, strict=True)):
        seen = 0
        for (at, number), places in zip(leaves, sample_places(batch.segments[row]), strict=True):
            shared, seen = int((places < seen).sum()), int(places[-1]) + 1
            item, _ = data.family.encoder.branch_items(read_item(data.index, ids[at]))[number]
            unpacked = Collator(data.family).batch([[([ids[at]], item)]])
            part, line = data.index.find(ids[at])
            family, conversation = part.measurer.family, data.conversation(ids[at])
            reason: str | None
            if conversation.prompts or _is_shortened(data, ids[at]):
                branch, alone, reason = None, None, "it was cut or divided, or its prompt is drawn"
            else:
                sizes = part.lines.media_sizes(line)
                branch = family.encoder.branch_samples(conversation, sizes)[number]
                alone, reason = _from_processor(family, branch, item, unpacked, part.options)
            yield BatchSample(
                id=ids[at],
                row=row,
                is_rejected=bool(item.encoded.rejected),
                places=places,
                shared_pixels=_pixels_in(data.family, item, unpacked["input_ids"][0, :shared]),
                alone=alone or _lone_row(unpacked, family),
                unpacked=unpacked,
                conversation=branch,
                without_processor=reason,
            )


def _lone_row(unpacked: ModelInputs, family: Family) -> ModelInputs:
    found = {name: value for name, value in unpacked.items() if name not in _FOR_PACKING}
    mask = {"attention_mask": torch.ones_like(found["input_ids"])}
    return found | (mask if family.grid_positions else {})  # an Omni numbers its tokens by it


def _pixels_in(family: Family, item: Item, prefix: torch.Tensor) -> dict[str, int]:
    """How many pixel values belong to the media in a sample's first tokens."""
    marks = family.token_ids.values()
    if not (media_tokens := sum(token in marks for token in prefix.tolist())):
        return {}
    ends = accumulate(sum(picture.layout.runs) for picture in item.media)
    within = item.media[: sum(end <= media_tokens for end in ends)]
    found = Collator(family).media_arguments([within])
    counts = {key: found[key].numel() for key in PIXEL_KEYS if torch.is_tensor(found.get(key))}
    return counts | {FEATURES: len(found.get(FEATURES, ()))}


def _is_shortened(data: Dataset, sample_id: int) -> bool:
    place = f"{data.place(sample_id)}: "
    return any(note.reason.startswith(place) for note in data.shortened)


def _from_processor(
    family: Family, conversation: Sample, item: Item, unpacked: ModelInputs, options: ReadOptions
) -> tuple[ModelInputs | None, str | None]:
    processor = getattr(family, "processor", None)
    clips = [part for part in item.media if part.layout.kind == AUDIO]
    owners = {part.family for part in item.media if part.layout.kind != AUDIO} or {family}
    if len({len(clip.pixels) for clip in clips}) > 1 and family.audio.pads_to_longest:
        return None, "the processor would pad its shorter clips, which changes their ends"
    if len(owners) > 1:
        return None, "its images have different settings"
    if processor is None and conversation.images:
        return None, "there is no transformers processor"
    if family.has_two_way_prompt and "\n" in conversation.turns[-1].text:
        return None, "its answer has several lines"
    pictures = [Image.fromarray(pixels) for pixels in item.images]
    (owner,) = owners
    sound = family.audio_call(clips) if clips else {}
    if conversation.videos:
        output = _with_videos(owner, conversation, item, pictures, sound, options)
        if output is None:
            return None, "processors cannot join these videos, or these with images"
    else:
        try:
            if owner is family and _is_plain(conversation, family):
                output = _from_template(family, conversation, item)
            else:
                output = owner.call(family.encoder.rendering(conversation), pictures, **sound)
        except Exception as error:  # a template or a processor can raise anything
            return None, f"the processor's apply_chat_template raised {error!r}"
    if not torch.equal(output["input_ids"], unpacked["input_ids"]):
        text = "".join(conversation.texts)
        if conversation.is_document and processor is None:
            return None, "a document has no chat template"
        if any(token.strip() and token in text for token in family.tokenizer.get_added_vocab()):
            return None, "its text spells a control token, which vlmpack keeps as text"
    return dict(output), None


def _from_template(family: Family, sample: Sample, item: Item) -> Any:
    processor, media = getattr(family, "processor", None), iter(item.media)
    messages = [
        {
            "role": turn.role,
            "content": turn.text if processor is None else [_part(p, media) for p in turn.parts],
        }
        for turn in sample.turns
    ]
    return (processor or family.tokenizer).apply_chat_template(
        messages, tokenize=True, return_dict=True, return_tensors="pt"
    )


def _with_videos(
    family: Family,
    sample: Sample,
    item: Item,
    images: list[Image.Image],
    sound: dict[str, Any],
    options: ReadOptions,
) -> Any:
    """The processor gets the chosen frames at their own size. None if it cannot take them."""
    clips = []
    sizes = [part.stored_size for part in item.media if part.layout.kind == VIDEO]
    for video, size in zip(sample.videos, sizes, strict=True):
        layout: Any = family.cached_layout(video.kind, tuple(size), True)
        frames = list(decode_frames(video, size, layout.frames, options))
        clips.append((torch.from_numpy(np.stack(frames)).permute(0, 3, 1, 2), size, layout))
    is_joined = family.video.token == family.image_token and len(item.media) > 1
    shapes = {(layout.tiles, *family.video.timing(layout).values()) for *_, layout in clips}
    if is_joined or len(shapes) > 1:
        return None
    output = family.call(
        family.encoder.rendering(sample), images, **video_call(family.video, clips) | sound
    )
    return {name: value for name, value in output.items() if name != "video_metadata"}


def _is_plain(sample: Sample, family: Family) -> bool:
    """Whether `apply_chat_template` writes its rendering from roles and parts alone."""
    more = sample.tools or sample.template_kwargs or family.options.chat_template_kwargs
    are_simple = all(turn.is_simple and not has_thought(turn) for turn in sample.turns)
    return family.encoder.follows_template and are_simple and not (more or sample.is_document)


def _part(part: object, media: Iterator[Picture]) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    kind = (decoded := next(media)).layout.kind
    content = Image.fromarray(decoded.pixels) if kind == IMAGE else decoded.pixels
    return {"type": kind, kind: content}

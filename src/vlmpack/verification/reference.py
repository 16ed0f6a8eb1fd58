"""Each sample of a batch by itself, as the processor makes it, with no help from packing."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from PIL import Image

from vlmpack.batch import Batch, sample_places
from vlmpack.data.dataset import Dataset
from vlmpack.data.reading import read_item
from vlmpack.models import CollateOptions
from vlmpack.models.row_tensors import TOKEN_COUNTS
from vlmpack.sample import Sample

ModelInputs = Mapping[str, Any]
TYPE_KEYS = ("token_type_ids", "mm_token_type_ids")
_FOR_PACKING = ("position_ids", "labels", "use_cache", "num_items_in_batch", TOKEN_COUNTS)


@dataclass(frozen=True, eq=False, kw_only=True)
class BatchSample:
    """A sample's place in a batch, and the model's arguments for it alone.

    `alone` has no positions, so the model makes its own. It is the processor's output, unless
    `without_processor` says why that is unavailable. `unpacked` is vlmpack's own output for the
    sample in a row by itself. `conversation` is None if the sample was cut or divided.
    `places` are its tokens' in the row. Its first `shared_pixels` pixel values are those of the
    sample before it.
    """

    id: int
    row: int
    places: torch.Tensor
    shared_pixels: int
    alone: ModelInputs
    unpacked: ModelInputs
    conversation: Sample | None
    without_processor: str | None

    def part_of(self, per_token: torch.Tensor) -> torch.Tensor:
        """This sample's part of a tensor whose last two axes are rows and length."""
        return per_token[..., self.row if per_token.shape[-2] > 1 else 0, self.places]


def samples_of(batch: Batch, data: Dataset) -> Iterator[BatchSample]:
    for row, (ids, segments) in enumerate(zip(batch.sample_ids, batch.segments, strict=True)):
        seen = 0
        for sample_id, places in zip(ids, sample_places(segments), strict=True):
            shared, seen = int((places < seen).sum()), int(places[-1]) + 1
            unpacked = data.sample(sample_id)
            conversation = None if _is_shortened(data, sample_id) else data.conversation(sample_id)
            alone, reason = _from_processor(data, sample_id, conversation, unpacked)
            yield BatchSample(
                id=sample_id,
                row=row,
                places=places,
                shared_pixels=_pixels_in(data, sample_id, unpacked["input_ids"][0, :shared]),
                alone=alone or {k: v for k, v in unpacked.items() if k not in _FOR_PACKING},
                unpacked=unpacked,
                conversation=conversation,
                without_processor=reason,
            )


def _pixels_in(data: Dataset, sample_id: int, prefix: torch.Tensor) -> int:
    """How many pixel values belong to the images in a sample's first tokens."""
    family = data.family
    if not (image_tokens := prefix.tolist().count(family.image_token_id)):
        return 0
    (pictures,) = family.pictures(read_item(data.index, sample_id))
    ends = accumulate(sum(picture.layout.runs) for picture in pictures)
    within = pictures[: sum(end <= image_tokens for end in ends)]
    pixels = family.image_arguments([within], CollateOptions()).get("pixel_values")
    return pixels.numel() if isinstance(pixels, torch.Tensor) else 0


def _is_shortened(data: Dataset, sample_id: int) -> bool:
    place = f"{data.place(sample_id)}: "
    return any(note.reason.startswith(place) for note in data.shortened)


def _from_processor(
    data: Dataset, sample_id: int, conversation: Sample | None, unpacked: ModelInputs
) -> tuple[ModelInputs | None, str | None]:
    family = data.family
    processor = getattr(family, "processor", None)
    if conversation is None:
        return None, "it was cut or divided"
    if processor is None and conversation.images:
        return None, "there is no transformers processor"
    if family.own_template and "\n" in conversation.turns[-1].text:
        return None, "its answer has several lines"
    pictures = [Image.fromarray(pixels) for pixels in read_item(data.index, sample_id).images]
    images = iter(pictures)
    messages = [
        {
            "role": turn.role,
            "content": turn.text if processor is None else [_part(p, images) for p in turn.parts],
        }
        for turn in conversation.turns
    ]
    try:
        if family.follows_template:
            output = (processor or family.tokenizer).apply_chat_template(
                messages, tokenize=True, return_dict=True, return_tensors="pt"
            )
        else:
            output = family.call(family.rendering(conversation), pictures)
    except Exception as error:  # a template or a processor can raise anything
        return None, f"the processor's apply_chat_template raised {error!r}"
    if not torch.equal(output["input_ids"], unpacked["input_ids"]):
        text = "".join(turn.text for turn in conversation.turns)
        if any(token.strip() and token in text for token in family.tokenizer.get_added_vocab()):
            return None, "its text spells a control token, which vlmpack keeps as text"
    return dict(output), None


def _part(part: object, images: Iterator[Image.Image]) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    return {"type": "image", "image": next(images)}

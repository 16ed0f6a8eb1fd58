"""Conversations for the model tests, and what the processor itself makes of them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from vlmpack.errors import BadRecordError
from vlmpack.models import Encoded, Family, Item
from vlmpack.models.collator import Collator
from vlmpack.models.encoding.image_layout import size_of
from vlmpack.models.encoding.samples import DecodedPart
from vlmpack.sample import ImageRef, ImageSize, Sample, Turn


def image(width: int, height: int) -> ImageRef:
    """Smooth colours that depend on the size."""
    coarse = np.random.default_rng([width, height]).integers(30, 226, (3, 3, 3), np.uint8)
    smooth = Image.fromarray(coarse).resize((width, height), Image.Resampling.BILINEAR)
    return ImageRef(name=f"{width}x{height}", pil=smooth)


def turn(role: str, *parts: str | ImageRef, trainable: bool = True) -> Turn:
    return Turn(role=role, parts=parts, trainable=trainable)


def chat(*turns: Turn) -> Sample:
    return Sample(turns=turns)


def ask(*parts: str | ImageRef, answer: str = "It is green.") -> Sample:
    return chat(turn("user", *parts), turn("assistant", answer))


def conversations(*, images: bool = True) -> list[Sample]:
    """One image, none, several, a system turn, and an image in a later turn."""

    def some(*sizes: tuple[int, int]) -> list[ImageRef]:
        return [image(*size) for size in sizes if images]

    return [
        ask(*some((70, 31)), "What is in the picture?", answer="A red square."),
        ask("What is 2 + 2?", answer="4"),
        ask(*some((20, 45), (64, 64)), "Are they alike?", answer="Non, très différents: 图"),
        chat(
            turn("system", "Be brief."),
            turn("user", "Hello"),
            turn("assistant", "Hi."),
            turn("user", "Look ", *some((33, 90)), " here."),
            turn("assistant", "A blue circle.\n\nIt is round."),
        ),
    ]


def try_encode(family: Family, sample: Sample) -> Encoded | BadRecordError:
    return family.encoder.encode([sample], [[ImageSize(*ref.pil.size) for ref in sample.images]])[0]


def encode(family: Family, sample: Sample) -> Encoded:
    encoded = try_encode(family, sample)
    if isinstance(encoded, BadRecordError):
        raise encoded
    return encoded


def item_with(family: Family, encoded: Encoded, images: Sequence[Any]) -> Item:
    media = [DecodedPart("image", pixels, size_of(pixels)) for pixels in images]
    return family.encoder.item(encoded, media)


def items(family: Family, samples: Sequence[Sample]) -> list[Item]:
    return [
        item_with(family, encode(family, sample), [np.asarray(ref.pil) for ref in sample.images])
        for sample in samples
    ]


def collate(
    family: Family, rows: Any, *, length: Any = None, options: Any = None
) -> dict[str, Any]:
    return Collator(family, options).collate(rows, length)


def trained_texts(family: Family, encoded: Encoded) -> list[str]:
    """The text of each stretch of tokens that has loss."""
    edges = np.flatnonzero(np.diff(encoded.scored, prepend=False, append=False))
    return [family.tokenizer.decode(encoded.ids[a:b]) for a, b in edges.reshape(-1, 2)]


def processed(processor: Any, sample: Sample) -> dict[str, torch.Tensor]:
    """The model's arguments for one sample, made without vlmpack."""

    def content(each: Turn) -> Any:
        if not hasattr(processor, "tokenizer"):
            return each.text
        return [
            {"type": "text", "text": part}
            if isinstance(part, str)
            else {"type": "image", "image": part.pil}
            for part in each.parts
        ]

    messages = [{"role": each.role, "content": content(each)} for each in sample.turns]
    if type(processor).__name__ == "PaliGemmaProcessor":
        return _for_paligemma(processor, sample)
    if type(processor).__name__.startswith("Glm"):  # whose answers stop at the next user's turn
        text = processor.apply_chat_template(messages) + "<|user|>"
        images = [ref.pil for ref in sample.images] or None
        return dict(processor(text=[text], images=images, return_tensors="pt"))
    return dict(
        processor.apply_chat_template(
            messages, tokenize=True, return_dict=True, return_tensors="pt"
        )
    )


def _for_paligemma(processor: Any, sample: Sample) -> dict[str, torch.Tensor]:
    question, answer = (each.text for each in sample.turns)
    if not sample.images:
        pair = f"<s>{question}\n", f"{answer}<eos>"
        return dict(processor.tokenizer(*pair, return_token_type_ids=True, return_tensors="pt"))
    images = [[ref.pil for ref in sample.images]]
    text = ["<image>" * len(sample.images) + question]
    output = processor(text=text, suffix=[answer], images=images, return_tensors="pt")
    return {name: value for name, value in output.items() if name != "labels"}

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
from vlmpack.sample import AudioRef, AudioSize, ImageRef, MediaRef, Sample, Turn

RATE = 16_000


def image(width: int, height: int) -> ImageRef:
    """Smooth colours that depend on the size."""
    coarse = np.random.default_rng([width, height]).integers(30, 226, (3, 3, 3), np.uint8)
    smooth = Image.fromarray(coarse).resize((width, height), Image.Resampling.BILINEAR)
    return ImageRef(name=f"{width}x{height}", pil=smooth)


def clip(samples: int, seed: int = 0) -> AudioRef:
    return AudioRef(name=f"{samples} {seed}")


def wave(part: AudioRef) -> Any:
    """A gliding tone in some noise."""
    length, _ = seed = list(map(int, part.name.split()))
    time, draw = np.arange(length) / RATE, np.random.default_rng(seed)
    tone = 0.3 * np.sin(draw.uniform(900, 3000) * time * (1 + time))
    return (tone + draw.normal(0, 0.02, length)).astype(np.float32)


def turn(role: str, *parts: str | MediaRef, trainable: bool = True) -> Turn:
    return Turn(role=role, parts=parts, trainable=trainable)


def chat(*turns: Turn) -> Sample:
    return Sample(turns=turns)


def ask(*parts: str | MediaRef, answer: str = "It is green.") -> Sample:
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


def spoken(*, images: bool) -> list[Sample]:
    """As `conversations`, with clips. Gemma 3n's last token is at the edge of the shorter ones.

    One sample's clips are of one length, as some processors would pad the shorter.
    """
    seen = [image(70, 31)] * images
    return [
        ask(clip(40_001), "What is said?", answer="A red square."),
        ask("What is 2 + 2?", answer="4"),
        ask(clip(8_400), *seen, clip(8_400, 1), "Are they alike?", answer="Non, très différents"),
        chat(
            turn("user", "Hello"),
            turn("assistant", "Hi."),
            turn("user", "Listen", clip(3_500), "here."),
            turn("assistant", "A blue circle.\n\nIt is round."),
        ),
    ]


def decoded(part: MediaRef) -> DecodedPart:
    if isinstance(part, AudioRef):
        return DecodedPart(part.kind, own := wave(part), AudioSize(len(own), RATE))
    return DecodedPart(part.kind, pixels := np.asarray(part.pil), size_of(pixels))


def try_encode(family: Family, sample: Sample) -> Encoded | BadRecordError:
    return family.encoder.encode([sample], [[decoded(part).size for part in sample.media]])[0]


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
        family.encoder.item(encode(family, sample), list(map(decoded, sample.media)))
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
            else {"type": "audio", "audio": wave(part)}
            if isinstance(part, AudioRef)
            else {"type": "image", "image": part.pil}
            for part in each.parts
        ]

    messages = [{"role": each.role, "content": content(each)} for each in sample.turns]
    if type(processor).__name__ == "PaliGemmaProcessor":
        return _for_paligemma(processor, sample)
    if type(processor).__name__ == "VoxtralProcessor":
        return _for_voxtral(processor, sample)
    if type(processor).__name__.startswith("Glm"):  # whose answers stop at the next user's turn
        text = processor.apply_chat_template(messages) + "<|user|>"
        images = [ref.pil for ref in sample.images] or None
        return dict(processor(text=[text], images=images, return_tensors="pt"))
    return dict(
        processor.apply_chat_template(
            messages, tokenize=True, return_dict=True, return_tensors="pt"
        )
    )


def _for_voxtral(processor: Any, sample: Sample) -> dict[str, torch.Tensor]:
    """Its processor needs mistral-common for a conversation. This is that library's format."""
    marks = {"system": "[SYSTEM_PROMPT]{}[/SYSTEM_PROMPT]", "user": "[INST]{}[/INST]"}
    extractor, text, clips = processor.feature_extractor, "<s>", []
    how = {"padding": True, "truncation": False, "pad_to_multiple_of": extractor.n_samples}
    how |= {"sampling_rate": RATE, "return_tensors": "pt"}
    for each in sample.turns:
        content = ""
        for part in each.parts:
            if isinstance(part, AudioRef):
                clips += [processor._retrieve_input_features([wave(part)], 400, **how)]
                part = "[BEGIN_AUDIO]" + "[AUDIO]" * 50 * len(clips[-1])
            content += part
        text += marks.get(each.role, "{}</s>").format(content)
    found = dict(processor.tokenizer(text, add_special_tokens=False, return_tensors="pt"))
    return found | ({"input_features": torch.cat(clips)} if clips else {})


def _for_paligemma(processor: Any, sample: Sample) -> dict[str, torch.Tensor]:
    question, answer = (each.text for each in sample.turns)
    if not sample.images:
        pair = f"<s>{question}\n", f"{answer}<eos>"
        return dict(processor.tokenizer(*pair, return_token_type_ids=True, return_tensors="pt"))
    images = [[ref.pil for ref in sample.images]]
    text = ["<image>" * len(sample.images) + question]
    output = processor(text=text, suffix=[answer], images=images, return_tensors="pt")
    return {name: value for name, value in output.items() if name != "labels"}

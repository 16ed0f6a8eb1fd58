"""Spare TRL's GRPO and RLOO the decoding and processing that they repeat for every rollout."""

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from jinja2 import TemplateError
from PIL import Image
from transformers import BatchFeature
from transformers.image_utils import load_image

from vlmpack.errors import BadRecordError, DataError
from vlmpack.integrations.hf_trainer.trl_audio import holds_audio
from vlmpack.integrations.hf_trainer.trl_examples import with_image_tokens
from vlmpack.models import Family, Picture
from vlmpack.sample import IMAGE

ENCODED = "vlmpack_prompt"  # the column that may hold an EncodedPrompt


@dataclass(frozen=True)
class EncodedPrompt:
    """A prompt as `vlmpack.load` has made it, which takes the place of TRL's rendering."""

    token_ids: list[int]
    media: Sequence[Picture]
    images: list[Image.Image]  # for vLLM and the logs


def images_in(row: Mapping[str, Any]) -> list[Any]:
    """Those in the columns that TRL reads."""
    found = row["images"] if "images" in row else [row.get("image")]
    return [image for image in found or () if image is not None]


def refuse_unread_media(data: Any, processor: Any) -> None:
    """TRL would train without the sound or the videos that the model could take."""
    if ENCODED in (first := next(iter(data))):
        return
    has_video = hasattr(processor, "video_processor") and first.keys() & {"video", "videos"}
    if has_video or (hasattr(processor, "feature_extractor") and holds_audio(data)):
        raise DataError(
            f"The data has {'videos' if has_video else 'audio'}, which TRL's GRPO and RLOO do not "
            "give to the model. `vlmpack train --reward-funcs` does. If the model is not meant to "
            "get that column, rename it."
        )


class LastBatchKept:
    """TRL asks for a generation batch again at each micro-batch, and uses only the first copy."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._last: tuple[list[int], list[Any]] = [], []

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> Any:
        return self._dataset[index]

    def __getitems__(self, indices: list[int]) -> list[Any]:
        if indices != self._last[0]:
            self._last = indices, self._dataset.__getitems__(indices)
        return [dict(row) for row in self._last[1]]


class TokensOnly:
    """Stands in for a processor, and writes an image's tokens without processing its pixels.

    If that gives two trial prompts other tokens, each distinct prompt is processed instead.
    """

    def __init__(self, processor: Any, family: Family) -> None:
        self.processor, self._family = processor, family
        self._adds_tokens: bool | None = None  # the processor's default, once the trials agree
        self.begin(processor)
        if family.image_token and (expected := _trials(processor)):
            for self._adds_tokens in (True, False, None):
                if _trials(self.begin(processor)) == expected:
                    break

    def begin(self, processor: Any, *, blank: bool = False) -> Any:
        """The stand-in for one batch. With `blank`, a call for tensors gets pixels of no use."""
        self._blank = blank
        self.processor, self._known, self._load = processor, dict[Any, Any](), cache(load_image)
        if not self._family.image_token:
            return processor
        stand_in, kind = copy(processor), type(processor)
        stand_in.__class__ = type(kind.__name__, (kind,), {"__call__": self._call})
        if blank:
            stand_in.image_processor = _blank_pixels
        return stand_in

    def loaded(self, rows: Sequence[Sequence[Any] | None] | None) -> list[list[Any]]:
        """Each row's images. A path or a URL is read once a batch, as the processor reads it."""
        return [
            [self._load(image) if isinstance(image, str) else image for image in row or ()]
            for row in rows or ()
        ]

    def _call(self, images: Any = None, text: Any = None, **keywords: Any) -> Any:
        given = {name: value for name, value in keywords.items() if value is not None}
        if images and self._blank and given.get("return_tensors"):
            return _blank_pixels(images)
        if not images or given.keys() - {"add_special_tokens", "padding"}:
            return self.processor(images=images, text=text, **keywords)
        rows = zip([text] if isinstance(text, str) else text, self.loaded(images), strict=True)
        return BatchFeature({"input_ids": [list(self._ids(*row, given)) for row in rows]})

    def _ids(self, text: str, images: list[Any], given: dict[str, Any]) -> Any:
        is_plain = all(isinstance(image, Image.Image) for image in images)
        sizes = tuple(image.size for image in images) if is_plain else None
        if sizes is not None and self._adds_tokens is not None:
            layouts = [self._family.cached_layout(IMAGE, size, len(sizes) == 1) for size in sizes]
            adds = given.get("add_special_tokens", self._adds_tokens)
            text = with_image_tokens(text, self._family, layouts)
            return self.processor.tokenizer(text, add_special_tokens=adds)["input_ids"]
        if sizes is None or (text, sizes) not in self._known:
            found = self.processor(images=[images] if images else None, text=[text], **given)
            self._known[text, sizes] = np.asarray(found["input_ids"][0]).tolist()
        return self._known[text, sizes]


def _blank_pixels(images: Sequence[Any], **_: Any) -> dict[str, torch.Tensor]:
    return {"pixel_values": torch.zeros(len(images))}


def _trials(processor: Any) -> list[Any] | None:
    found = []
    parts = [{"type": IMAGE, IMAGE: Image.new("RGB", size)} for size in ((96, 24), (32, 128))]
    for count in (1, 2):
        chat = [{"role": "user", "content": [*parts[:count], {"type": "text", "text": "Why?"}]}]
        try:
            ids = processor.apply_chat_template([chat], add_generation_prompt=True, tokenize=True)
        except (ValueError, TypeError, TemplateError, BadRecordError):
            return None  # such as a template that takes only one image
        found.append(np.asarray(ids).tolist())
    return found

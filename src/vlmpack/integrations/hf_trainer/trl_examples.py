"""TRL's examples as samples, with the tokens and labels that TRL's own collator gives them.

The collator is run on each example alone. Processing its images would take as long as an epoch of
TRL's loading, so it gets a stand-in for the processor that only writes each image's tokens.
"""

import threading
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version
from typing import Any

import numpy as np
import orjson
import torch
import xxhash
from PIL import Image
from transformers.utils.chat_template_utils import render_jinja_template

from vlmpack.errors import BadRecordError
from vlmpack.models import Family
from vlmpack.models.encoding.image_layout import ImageLayout
from vlmpack.models.row_tensors import IGNORE_INDEX
from vlmpack.sample import IMAGE, MediaSize, Sample, Tokens, Turn

_PAIR_COLUMNS = ("rejected", "rejected_ids")
_PROCESSING = threading.Lock()  # a processor switches its tokenizer's padding as it runs


@dataclass(frozen=True, kw_only=True)
class ExampleReader:
    """A layout function. Without `runs_processor`, `collator` has no processor of its own."""

    collator: Any
    columns: tuple[str, ...] | None  # those that TRL keeps, or None for all
    runs_processor: bool = False
    trl_version: str = version("trl")  # for the cache's key

    @property
    def _takes_images(self) -> bool:
        return hasattr(self.collator, "processor")

    def __call__(self, record: Mapping[str, Any]) -> Sample:
        example, images = self.parts(record)
        # Reading needs turns, and they decide which samples count as the same.
        content = {k: value for k, value in example.items() if not k.startswith("ref_")}
        text = orjson.dumps(content, default=_plain, option=orjson.OPT_SORT_KEYS)
        name = xxhash.xxh3_128_hexdigest(text)
        asked = Turn(role="user", parts=(*images, name))
        sides = [(asked, Turn(role="assistant", parts=(side,))) for side in ("chosen", "rejected")]
        is_pair = any(column in example for column in _PAIR_COLUMNS)
        return Sample(
            turns=sides[0],
            rejected=sides[1] if is_pair else (),
            tokenize=partial(self.tokens, example),
        )

    def parts(self, record: Mapping[str, Any]) -> tuple[dict[str, Any], list[Any]]:
        """An example without its images, and its images in order."""
        example = {k: v for k, v in record.items() if self.columns is None or k in self.columns}
        if not self._takes_images:
            return example, []
        images = example.pop("images", None)
        images = [example.pop("image")] if "image" in example else list(images or ())
        if isinstance(example.get("messages"), list):
            example["messages"], images = _without_images(example["messages"], images)
        return example, images

    def tokens(
        self,
        example: dict[str, Any],
        family: Family,
        sizes: Sequence[MediaSize],
        layouts: Sequence[ImageLayout],
    ) -> list[Tokens]:
        try:
            found = _sequences(self._collated(example, family, sizes, layouts))
        except (ValueError, KeyError, TypeError, IndexError) as error:
            raise BadRecordError("refused by TRL", f"{type(error).__name__}: {error}") from error
        if not self._takes_images:
            return found
        limit = self.collator.max_length
        for ids, _ in found:
            if limit is not None and (ids[limit:] == family.image_token_id).any():
                raise BadRecordError(
                    "image cut by max_length",
                    f"it has {len(ids):,} tokens, and max_length={limit} would cut an image. Set "
                    "max_length=None.",
                )
        return [Tokens(ids[:limit], scored[:limit]) for ids, scored in found]

    def _collated(
        self,
        example: dict[str, Any],
        family: Family,
        sizes: Sequence[MediaSize],
        layouts: Sequence[ImageLayout],
    ) -> Any:
        if not self._takes_images:
            return self.collator([example])
        collator, example = replace(self.collator, max_length=None), deepcopy(example)
        if self.runs_processor:
            blanks = [Image.new("RGB", (size[0], size[1])) for size in sizes]
            with _PROCESSING:
                return collator([example | {"images": blanks}])
        collator.processor = _ImageTokensOnly(family, layouts)
        return collator([example | {"images": [Image.new("RGB", (1, 1))] * len(sizes)}])


class _ImageTokensOnly:
    """As much of a processor as TRL's collators use, for one example."""

    def __init__(self, family: Family, layouts: Sequence[ImageLayout]) -> None:
        self.tokenizer, self._processor = family.tokenizer, family.made_from
        self._expanded = partial(with_image_tokens, family=family, layouts=layouts)

    def __call__(self, text: Sequence[str], **_: Any) -> dict[str, torch.Tensor]:
        """Several texts are copies of one prompt, so none needs padding."""
        ids = torch.tensor([self._encoding(each).ids for each in text], dtype=torch.int64)
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}

    def apply_chat_template(
        self,
        conversation: Any,
        *,
        tokenize: bool = False,
        return_assistant_tokens_mask: bool = False,
        **keywords: Any,
    ) -> Any:
        for name in ("processor_kwargs", "return_dict", "return_tensors"):
            keywords.pop(name, None)
        if not return_assistant_tokens_mask:
            text = self._processor.apply_chat_template(conversation, **keywords)
            return self(text) if tokenize else text
        keywords["chat_template"] = keywords.get("chat_template") or self._processor.chat_template
        variables = self.tokenizer.special_tokens_map | keywords
        rendered: Any = render_jinja_template(
            conversation, return_assistant_tokens_mask=True, **variables
        )
        (text,), (answers,) = rendered
        starts, ends = np.array(self._encoding(text).offsets).T
        mask = np.zeros(len(starts), np.int64)
        for span in answers:
            first, last = (len(self._expanded(text[:edge])) for edge in span)
            mask[(ends > first) & (starts < last)] = 1
        return self([text]) | {"assistant_masks": torch.from_numpy(mask)[None]}

    def _encoding(self, text: str) -> Any:
        backend = self.tokenizer.backend_tokenizer
        return backend.encode(self._expanded(text), add_special_tokens=False)


def with_image_tokens(text: str, family: Family, layouts: Sequence[ImageLayout]) -> str:
    """A rendering, or its beginning, as the processor writes it out for the tokenizer."""
    placeholder = family.media_adapters()[IMAGE].placeholder
    first, *rest = text.split(placeholder)
    if len(rest) > len(layouts):
        raise ValueError(f"it has {len(rest)} {placeholder} for {len(layouts)} images")
    images = (
        "".join(p if isinstance(p, str) else family.image_token * p for p in layout.parts)
        for layout in layouts
    )
    return first + "".join(map(str.__add__, images, rest))


def _sequences(collated: Mapping[str, Any]) -> list[Tokens]:
    """One sequence, the two sides of a pair, or the samples that TRL has packed into a row."""
    ids = collated["input_ids"].numpy()
    if "completion_mask" in collated:
        scored = collated["completion_mask"].numpy() != 0
    else:
        scored = collated["labels"].numpy() != IGNORE_INDEX
        if (collated["labels"].numpy() != ids)[scored].any():
            raise ValueError("its labels are other tokens than its input_ids, or are shifted")
    if "attention_mask" in collated:
        real = collated["attention_mask"].numpy() != 0
        return [Tokens(ids[at, own], scored[at, own]) for at, own in enumerate(real)]
    starts = np.flatnonzero(collated["position_ids"][0].numpy() == 0)[1:]
    return list(map(Tokens, np.split(ids[0], starts), np.split(scored[0], starts)))


def _without_images(messages: list[Any], images: list[Any]) -> tuple[list[Any], list[Any]]:
    """A message may hold an image itself, or leave a place for the next of `images`."""
    waiting, found, plain = list(images), [], []
    for message in messages:
        if not isinstance(parts := message.get("content"), list):
            plain.append(message)
            continue
        for part in parts:
            if (kind := part.get("type")) in ("video", "audio"):
                raise BadRecordError(f"{kind} in a message", "read such data with vlmpack.load.")
            if kind == IMAGE and part.get(IMAGE) is not None:
                found.append(part[IMAGE])
            elif kind == IMAGE and waiting:
                found.append(waiting.pop(0))
        content = [{k: value for k, value in part.items() if k != IMAGE} for part in parts]
        plain.append(message | {"content": content})
    return plain, found + waiting


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)

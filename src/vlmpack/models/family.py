"""The one interface behind which every model family sits."""

import json
import warnings
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
import xxhash

from vlmpack.errors import BadRecordError, SettingsError, UnsupportedModelError, VlmpackWarning
from vlmpack.models.attention.isolation import check_isolation, check_positions
from vlmpack.models.encoding.encoded import Encoded, Item
from vlmpack.models.encoding.encoder import Encoder, MarkedText
from vlmpack.models.encoding.image_layout import ImageLayout, Picture, dummy_picture, size_of
from vlmpack.models.memo import Memo
from vlmpack.models.options import CollateOptions, EncodeOptions
from vlmpack.models.pixels.image_ops import UNCHANGED, Normalization, pins
from vlmpack.models.pixels.threads import single_threaded
from vlmpack.models.row_tensors import IGNORE_INDEX, RowArrays, assemble_rows
from vlmpack.sample import ImageSize, Sample

_ENCODING_VERSION = 1  # raise it when the same sample and settings give another `Encoded`
_VARLEN_WARNING = (
    "this model can hand the text's cu_seq_lens to its vision tower, which FlashAttention would "
    "then cut in the wrong places. If you use it, do so for the text alone: "
    "attn_implementation={'text_config': 'flash_attention_2', 'vision_config': 'sdpa'}"
)


class Family:
    """Encodes samples and collates rows. By itself it serves text-only causal models.

    A family with images overrides `layout` and `image_arguments`. It owns the tokenizer that it
    is given: `family_for` hands it a copy.
    """

    name = "text"
    grid_positions = False  # whether `token_arguments` gives M-RoPE positions
    shift_labels = False
    vision_reads_varlen = False  # whether the model hands cu_seq_lens to its vision tower too
    normalization: Normalization = UNCHANGED

    def __init__(
        self,
        tokenizer: Any,
        options: EncodeOptions,
        *,
        image_token: str = "",
        placeholder: str | None = None,
        processor: Any = None,
    ) -> None:
        if getattr(tokenizer, "backend_tokenizer", None) is None:
            raise UnsupportedModelError(
                f"{type(tokenizer).__name__} cannot say which characters a token covers, which "
                "labels need; use a tokenizer that has a tokenizer.json"
            )
        tokenizer.backend_tokenizer.no_padding()
        tokenizer.backend_tokenizer.no_truncation()
        self.tokenizer = tokenizer
        self.options = options
        self.image_token = image_token
        self._encoder = Encoder(
            tokenizer,
            options,
            template=_template_of(processor, tokenizer),
            placeholder=placeholder or image_token,
            image_token=image_token,
            as_processor=processor is not None,
        )
        self.image_token_id: int | None = self._encoder.image_token_id
        fillers = (tokenizer.pad_token_id, tokenizer.eos_token_id, 0, 1)
        self.pad_token_id: int = next(i for i in fillers if i not in (None, self.image_token_id))
        self._layouts: Memo[tuple[ImageSize, bool], ImageLayout] = Memo()
        special = [tokenizer.special_tokens_map, sorted(tokenizer.all_special_tokens)]
        self._tokenizer_digest = _digest([tokenizer.backend_tokenizer.to_str(), special])

    def layout(self, size: ImageSize, *, alone: bool) -> ImageLayout:
        """What an image becomes; `alone` if its sample has no other. ValueError refuses it."""
        raise BadRecordError(
            "image for a text-only model", "pass the processor of a vision-language model"
        )

    def image_arguments(
        self, samples: Sequence[Sequence[Picture]], options: CollateOptions
    ) -> dict[str, Any]:
        """The model's arguments for the images of each sample that has any, in batch order."""
        return {}

    def token_arguments(self, rows: RowArrays, pictures: Sequence[Picture]) -> dict[str, Any]:
        """Arguments with a value for each token, to add to the usual ones or replace them."""
        return {}

    def image_settings(self) -> Mapping[str, Any]:
        """Everything that `layout` depends on, as JSON values."""
        return {}

    def dummy(self) -> Picture:
        """An image that costs no more than any sample's images do."""
        size = ImageSize(8, 8)
        return dummy_picture(self.layout(size, alone=True), size)

    def check_model(self, config: Any) -> None:
        """Raise UnsupportedModelError if this family's batches would train that model wrongly."""
        check_isolation(config)
        check_positions(config, grid=self.grid_positions)
        expected = getattr(config, "image_token_id", None)
        if None not in (expected, self.image_token_id) and expected != self.image_token_id:
            raise UnsupportedModelError(
                f"the model takes images at token {expected}, but the processor writes token "
                f"{self.image_token_id}; use the processor that belongs to the model"
            )

    def fingerprint(self) -> dict[str, str]:
        """Named digests of all that `encode` depends on."""
        labels = [self.options.train_on, self.options.allow_special_tokens]
        return {
            "model family": _digest([self.name, type(self).__name__, _ENCODING_VERSION]),
            "tokenizer": self._tokenizer_digest,
            "chat template": _digest(self._encoder.template.source),
            "image settings": _digest([self.image_token, self.image_settings()]),
            "labels": _digest(labels),
        }

    @cached_property
    def dummy_tokens(self) -> int:
        """The room that `CollateOptions(dummy_image=True)` needs in a row."""
        return self._dummy[0].tokens if self.image_token else 0

    def encode(
        self, samples: Sequence[Sample], sizes: Sequence[Sequence[ImageSize]]
    ) -> list[Encoded | BadRecordError]:
        """Tokens and labels from text and image sizes. A bad record's error is returned."""
        drafts: list[MarkedText | BadRecordError] = []
        for sample, sample_sizes in zip(samples, sizes, strict=True):
            try:
                drafts.append(self._encoder.draft(sample, self._layouts_of(sample_sizes)))
            except BadRecordError as error:
                drafts.append(error)
        finished = iter(self._encoder.finish([d for d in drafts if isinstance(d, MarkedText)]))
        return [next(finished) if isinstance(draft, MarkedText) else draft for draft in drafts]

    def collate(
        self,
        rows: Sequence[Sequence[Item]],
        *,
        length: int | None = None,
        options: CollateOptions = CollateOptions(),  # noqa: B008 (frozen)
    ) -> dict[str, Any]:
        """Model arguments for these rows, padded to `length` or to the longest.

        There is no `attention_mask`, and `use_cache` is false: only then does transformers read
        sample boundaries from `position_ids`.
        """
        if not rows:
            raise SettingsError("a batch needs at least one row; an empty row is a filler")
        segments = [[item.encoded for item in row] for row in rows]
        samples = [pictures for row in rows for item in row if (pictures := self._pictures(item))]
        if options.padding_free:
            segments, length = [[encoded for row in segments for encoded in row]], None
        if options.dummy_image and self.image_token and not samples:
            encoded, picture = self._dummy
            min(segments, key=lambda row: sum(each.tokens for each in row)).append(encoded)
            samples = [[picture]]

        laid = assemble_rows(
            [[_expanded(encoded) for encoded in row] for row in segments],
            pad_id=self.pad_token_id,
            length=length,
        )
        arguments: dict[str, Any] = {
            "input_ids": laid.input_ids,
            "position_ids": laid.position_ids,
            # What rolls round to the end is a first token's label, which is always ignored.
            "labels": np.roll(laid.labels, -1, axis=1) if self.shift_labels else laid.labels,
            "use_cache": False,
            **self.token_arguments(laid, [picture for sample in samples for picture in sample]),
        }
        if options.varlen or options.padding_free:
            if samples and self.vision_reads_varlen:
                warnings.warn(_VARLEN_WARNING, VlmpackWarning, stacklevel=2)
            offsets = laid.cu_seq_lens
            longest = int(np.diff(offsets).max())
            arguments.update(cu_seq_lens_q=offsets, cu_seq_lens_k=offsets)
            arguments.update(max_length_q=longest, max_length_k=longest)
        if (laid.labels == IGNORE_INDEX).all():
            arguments["num_items_in_batch"] = 1  # the loss is then 0 / 1, where a mean is 0 / 0
        with single_threaded():
            if samples:
                arguments.update(self.image_arguments(samples, options))
            return {key: _as_argument(value, pins(options)) for key, value in arguments.items()}

    def warm_up(self, options: CollateOptions) -> None:
        """Compile or load the pixel kernels now, so that the first batch doesn't wait for them."""
        bare = CollateOptions(pixels=options.pixels, uint8=options.uint8, dummy_image=True)
        self.collate([[]], options=bare)

    def normalize(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments with uint8 pixels turned into the model's floats, on their device."""
        pixels = arguments.get("pixel_values")
        if not isinstance(pixels, torch.Tensor) or pixels.dtype != torch.uint8:
            return dict(arguments)
        planes = pixels if pixels.ndim > 2 else pixels.view(len(pixels), 3, 1, -1)
        return {**arguments, "pixel_values": self.normalization.apply(planes).view(pixels.shape)}

    @cached_property
    def _dummy(self) -> tuple[Encoded, Picture]:
        picture = self.dummy()
        return self._encoder.image_alone(picture.layout), picture

    def _layouts_of(self, sizes: Sequence[ImageSize]) -> list[ImageLayout]:
        return [self._layout_of(ImageSize(*size), len(sizes) == 1) for size in sizes]

    def _layout_of(self, size: ImageSize, alone: bool) -> ImageLayout:
        try:
            return self._layouts.get((size, alone), lambda: self.layout(size, alone=alone))
        except BadRecordError:
            raise
        except (ValueError, ZeroDivisionError) as error:
            raise BadRecordError(
                "image shape refused",
                f"the processor cannot take {size.width} x {size.height} pixels ({error}); "
                "crop or pad the image",
            ) from error

    def _pictures(self, item: Item) -> list[Picture]:
        for image in item.images:
            if image.dtype != np.uint8 or image.shape[2:] != (3,):
                raise BadRecordError(
                    "not an RGB image",
                    f"expected uint8 of height x width x 3, got {image.dtype} of {image.shape}",
                )
        sizes = [size_of(image) for image in item.images]
        layouts = self._layouts_of(sizes)
        if not self._encoder.matches(item.encoded, layouts):
            found = ", ".join(f"{width} x {height}" for width, height in sizes) or "none"
            raise BadRecordError(
                "image size changed",
                f"the sample's tokens were made for images of other sizes than those loaded "
                f"({found}); index the data again, and keep image transforms from changing sizes",
            )
        pairs = zip(item.images, layouts, strict=True)
        return [Picture(pixels=pixels, layout=layout) for pixels, layout in pairs]


def _template_of(processor: Any, tokenizer: Any) -> str:
    template = getattr(processor, "chat_template", None) or tokenizer.chat_template
    if isinstance(template, Mapping):
        template = template.get("default")
    if not template:
        raise SettingsError(
            "the processor has no default chat template; use an instruction-tuned model's, or "
            "give one as chat_template, in processor_kwargs or to FixedImageProcessor"
        )
    return str(template)


def _digest(value: Any) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(value, sort_keys=True, default=str).encode())


def _expanded(encoded: Encoded) -> tuple[Any, Any]:
    labels = np.where(encoded.trained, encoded.ids, IGNORE_INDEX)
    return encoded.ids.repeat(encoded.repeats), labels.repeat(encoded.repeats)


def _as_argument(value: Any, pin: bool) -> Any:
    if isinstance(value, np.ndarray):
        value = torch.from_numpy(value)
    return value.pin_memory() if pin and isinstance(value, torch.Tensor) else value

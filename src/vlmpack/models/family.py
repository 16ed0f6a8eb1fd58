"""The one interface behind which every model family sits."""

import json
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
import xxhash

from vlmpack.batch import Batch, sample_lengths_in
from vlmpack.compat import token_libraries
from vlmpack.errors import BadRecordError, SettingsError, UnsupportedModelError, VlmpackWarning
from vlmpack.memo import Memo
from vlmpack.models.adapters import MediaAdapter
from vlmpack.models.attention.isolation import (
    UNPACKED_REMEDY,
    ModelNeeds,
    check_one_sequence,
    needs_of,
)
from vlmpack.models.attention.tree import TreePositions
from vlmpack.models.encoding.chat_template import template_of
from vlmpack.models.encoding.encoded import Encoded, Item, leaves_in
from vlmpack.models.encoding.encoder import Encoder
from vlmpack.models.encoding.image_layout import ImageLayout, Picture, dummy_picture, size_of
from vlmpack.models.encoding.samples import SampleEncoding
from vlmpack.models.options import CollateOptions, EncodeOptions
from vlmpack.models.pixels.image_ops import UNCHANGED, Normalization, pins
from vlmpack.models.pixels.threads import single_threaded
from vlmpack.models.row_tensors import TOKEN_COUNTS, RowArrays, assemble_rows, label_logits
from vlmpack.models.weighted_labels import guarded
from vlmpack.planning.settings import Dummies
from vlmpack.sample import IMAGE, VIDEO, ImageSize

_ENCODING_VERSION = 1  # raise it when the same sample and settings give another `Encoded`
_MENDED_ENCODINGS = 1  # raise it after mending a rare fault: indexes are made again, states resume
_VARLEN_WARNING = (
    "this model can hand the text's cu_seq_lens to its vision tower, which FlashAttention would "
    "then cut in the wrong places. If you use it, do so for the text alone: "
    "attn_implementation={'text_config': 'flash_attention_2', 'vision_config': 'sdpa'}"
)


class Family(SampleEncoding):
    """Encodes samples and collates rows. By itself it serves text-only causal models.

    A family with images overrides `layout` and `image_arguments`. It owns the tokenizer that it
    is given: `family_for` hands it a copy.
    """

    name = "text"
    grid_positions = False  # whether `token_arguments` gives M-RoPE positions
    follows_forks = False  # whether a `token_arguments` of its own is right for shared prefixes
    shift_labels = False
    vision_reads_varlen = False  # whether the model hands cu_seq_lens to its vision tower too
    normalization: Normalization = UNCHANGED
    needs = ModelNeeds()  # of the model last checked, or as far as the processor shows them
    refusal: str | None = None  # why no model with this processor can be packed
    own_template: str | None = None  # in place of the processor's chat template
    saved_as: tuple[str, str] | None = None  # the name and the class that saved states know
    varying_settings: tuple[str, ...] = ()  # those in which a mixture's sources may differ
    sees_all_images = False  # whether a row attends to the images that pad its batch
    takes_padding_mask = True
    video: Any = None  # its `VideoRules`, if it takes video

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
        self.made_from = tokenizer if processor is None else processor
        self.options = options
        self.image_token = image_token
        self._placeholder = placeholder or image_token
        self._encoder = Encoder(
            tokenizer,
            options,
            template=self.own_template or template_of(processor, tokenizer),
            adapters=self.media_adapters(),
            as_processor=processor is not None,
            video_template=self.video_template(),
        )
        self.image_token_id: int | None = self._encoder.token_ids.get(IMAGE)
        fillers = (tokenizer.pad_token_id, tokenizer.eos_token_id, 0, 1)
        taken = (None, *self._encoder.token_ids.values())
        self.pad_token_id: int = next(i for i in fillers if i not in taken)
        self._layouts: Memo[tuple[Any, ...], ImageLayout] = Memo()
        self._dummies: Memo[str, Picture] = Memo()
        special = [tokenizer.special_tokens_map, sorted(tokenizer.all_special_tokens)]
        self._tokenizer_digest = _digest([tokenizer.backend_tokenizer.to_str(), special])

    def media_adapters(self) -> dict[str, MediaAdapter]:
        """An adapter for each kind of media that the family takes."""
        token, placeholder = self.image_token, self._placeholder
        images = MediaAdapter(token, placeholder, size_of, self.layout, self.image_arguments)
        return {IMAGE: images} | ({VIDEO: self.video.adapter()} if self.video else {})

    def video_template(self) -> str | None:
        """The chat template for samples with video, where the processor has another for them."""
        return None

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

    def check_model(self, config: Any, *, packed: bool = True) -> None:
        """Raise UnsupportedModelError if this family's batches would train that model wrongly.

        From then on, batches hold what that model needs.
        """
        needs = self._needs_of(config)
        if packed:
            needs.check_packing()
        check_one_sequence(config)
        expected = getattr(config, "image_token_id", None)
        if None not in (expected, self.image_token_id) and expected != self.image_token_id:
            raise UnsupportedModelError(
                f"the model takes images at token {expected}, but the processor writes token "
                f"{self.image_token_id}; use the processor that belongs to the model"
            )
        self.needs = needs

    def fit_to(self, config: Any) -> None:
        """Note what a model needs, and check nothing."""
        self.needs = self._needs_of(config)

    def _needs_of(self, config: Any) -> ModelNeeds:
        needs = needs_of(config, grid=self.grid_positions)
        return replace(needs, refusal=self.refusal or needs.refusal)

    def fingerprint(self) -> dict[str, str]:
        """Named digests of all that `encode` depends on."""
        names = self.saved_as or (self.name, type(self).__name__)
        return {
            "model family": _digest([*names, _ENCODING_VERSION]),
            "tokenizer": self._tokenizer_digest,
            "chat template": _digest(self._encoder.template.source),
            "image settings": _digest([self.image_token, self.image_settings()]),
            "labels": self._labels_digest(self.options.changes()),
        }

    def common_facts(self) -> dict[str, str]:
        """What of `fingerprint` all sources of a mixture must share."""
        settings = {
            k: v for k, v in self.image_settings().items() if k not in self.varying_settings
        }
        return self.fingerprint() | {
            "image settings": _digest([self.image_token, settings]),
            "video settings": _digest(self.video and self.video.common_settings()),
            "labels": self._labels_digest({}),
        }

    def _labels_digest(self, changes: dict[str, Any]) -> str:
        labels: list[Any] = [self.options.train_on, self.options.allow_special_tokens]
        return _digest([*labels, *filter(None, [self._encoder.template.stops.change, changes])])

    def code_fingerprint(self) -> list[Any]:
        """What else could change tokens under the same settings, for the index's key.

        Saved states leave it out, so that they resume after an upgrade that changes no size.
        """
        return [token_libraries(), _MENDED_ENCODINGS]

    @cached_property
    def dummy_tokens(self) -> int:
        """The room that `CollateOptions(dummy_image=True)` needs in a row."""
        return self._dummy(IMAGE)[0].tokens if self.image_token else 0

    def dummies(self, *, images: bool = True, videos: bool = False) -> Dummies:
        """What makes every batch run the vision tower equally often, for data of these kinds.

        With both kinds, any batch may lack one, so every row keeps room for the larger dummy.
        """
        if not (videos and self.video) or self.video.token == self.image_token:
            return Dummies(self.dummy_tokens)
        tokens = self._dummy(VIDEO)[0].tokens
        if not images:
            return Dummies(tokens, video=True)
        least, most = sorted((tokens, self.dummy_tokens))
        return Dummies(least, video=True, reserved=most)

    def check_sharing(self) -> None:
        if type(self).token_arguments is not Family.token_arguments and not self.follows_forks:
            raise UnsupportedModelError(
                f"{type(self).__name__}.token_arguments may take a tree for one sample; make it "
                "follow rows.segments and set follows_forks = True, or leave share_prefix out"
            )

    @property
    def follows_template(self) -> bool:
        """Whether `rendering` is just what `apply_chat_template` writes."""
        return not (self.own_template or self._encoder.template.stops.added)

    def call(self, text: str, images: Sequence[Any], **settings: Any) -> Any:
        """The processor's own arguments for a rendering and its images."""
        return self.tokenizer([text], add_special_tokens=False, return_tensors="pt")

    def collate(
        self,
        rows: Sequence[Sequence[Item]],
        *,
        length: int | None = None,
        options: CollateOptions = CollateOptions(),  # noqa: B008 (frozen)
    ) -> dict[str, Any]:
        """Model arguments for these rows, padded to `length` or to the longest.

        Packed rows have no `attention_mask`, and `use_cache` is false: only then does transformers
        read sample boundaries from `position_ids`.
        """
        laid, samples = self._lay_out(rows, length, options)
        self.needs.check_lengths(laid)
        arguments: dict[str, Any] = {
            "input_ids": laid.input_ids,
            "position_ids": laid.position_ids,
            "labels": self._as_targets(laid.labels),
            "use_cache": False,
            **self.token_arguments(laid, [picture for sample in samples for picture in sample]),
        }
        if self.needs.refusal:
            del arguments["position_ids"]  # the model knows best how to number a lone sample
        is_lone = not any(item.encoded.forks for row in rows for item in row)
        if (options.unpacked or self.needs.refusal) and self.takes_padding_mask and is_lone:
            arguments["attention_mask"] = laid.padding_mask()
        else:
            arguments |= self._boundaries(laid, arguments["position_ids"], bool(samples), options)
        if options.logits == "labels":
            arguments.update(label_logits(laid.labels, laid.weights))
        if not laid.weights.any():
            arguments["num_items_in_batch"] = 1  # the loss is then 0 / 1, where a mean is 0 / 0
        with single_threaded():
            arguments |= self.media_arguments(samples, options)
            return {key: _tensor(value, options) for key, value in arguments.items()}

    def media_arguments(
        self, samples: Sequence[Sequence[Picture]], options: CollateOptions
    ) -> dict[str, Any]:
        """Frames that fill the images' token go among the images, in the order of the tokens."""
        adapters = self.media_adapters()
        arguments: dict[str, Any] = {}
        for token, adapter in {a.token: a for a in reversed(adapters.values())}.items():
            own = ([p for p in each if adapters[p.layout.kind].token == token] for each in samples)
            if found := list(filter(None, own)):
                arguments |= adapter.arguments(found, options)
        return arguments

    def batch(
        self,
        rows: Sequence[Sequence[tuple[int | list[int], Item]]],
        *,
        length: int | None,
        options: CollateOptions,
        **fields: Any,
    ) -> Batch:
        """`collate` for rows of items with their samples' ids. `fields` are the Batch's others."""
        items = [[item for _, item in row] for row in rows]
        arguments = self.collate(items, length=length, options=options)
        if options.padding_free:
            rows = [[entry for row in rows for entry in row]]
        # `collate` returns only arguments, and subclasses may override it. A dummy image is last
        # in its row and has no loss, so it is like padding here.
        expanded = [[item.encoded.expanded() for _, item in row] for row in rows]
        laid = assemble_rows(expanded, pad_id=self.pad_token_id)
        width = arguments["input_ids"].shape[-1]
        weights = np.pad(laid.weights, [(0, 0), (0, max(width - laid.weights.shape[1], 0))])
        leaves = list(map(leaves_in, rows))
        if fields.get("total_weight") is not None:
            arguments = {k: guarded(v) if k.endswith("labels") else v for k, v in arguments.items()}
        return Batch(
            arguments=arguments,
            sample_ids=[[int(i) for ids, _ in row for i in np.atleast_1d(ids)] for row in rows],
            sample_lengths=list(map(sample_lengths_in, laid.segments, leaves)),
            leaves=leaves,
            labels_shifted=self.shift_labels,
            segments=laid.segments,
            weights=_tensor(self._as_targets(weights[:, :width]), options),
            normalize=self.normalize if options.uint8 else None,
            **fields,
        )

    def warm_up(self, options: CollateOptions) -> None:
        """Compile or load the pixel kernels now, so that the first batch doesn't wait for them."""
        bare = CollateOptions(pixels=options.pixels, uint8=options.uint8, dummy_image=True)
        self.collate([[]], options=bare)

    def normalize(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments with uint8 pixels turned into the model's floats, on their device."""
        changed = dict(arguments)
        for name, owner in (("pixel_values", self), ("pixel_values_videos", self.video)):
            pixels = arguments.get(name)
            if isinstance(pixels, torch.Tensor) and pixels.dtype == torch.uint8:
                floats = owner.normalization.apply(self.planes_of(pixels))
                changed[name] = floats.reshape(pixels.shape)
        return changed

    def planes_of(self, pixels: torch.Tensor) -> torch.Tensor:
        """The same values in the shape (..., 3, height, width)."""
        return pixels if pixels.ndim > 2 else pixels.reshape(len(pixels), 3, 1, -1)

    def _boundaries(
        self, laid: RowArrays, positions: Any, has_images: bool, options: CollateOptions
    ) -> dict[str, Any]:
        """What packed rows need besides their positions."""
        found: dict[str, Any] = {}
        if laid.has_forks or (self.needs.packed_attention and max(map(len, laid.segments)) > 1):
            found["position_ids"] = torch.as_tensor(positions).as_subclass(TreePositions)
        if (options.varlen or options.padding_free) and not laid.has_forks:
            if has_images and self.vision_reads_varlen:
                warnings.warn(_VARLEN_WARNING, VlmpackWarning, stacklevel=3)
            found |= laid.varlen_arguments()
        if self.needs.token_counts:
            found[TOKEN_COUNTS] = laid.token_counts()
        return found

    def _dummy(self, kind: str) -> tuple[Encoded, Picture]:
        picture = self._dummies.get(kind, self.dummy if kind == IMAGE else self.video.dummy)
        return self._encoder.media_alone(picture.layout), picture

    def _lay_out(
        self, rows: Sequence[Sequence[Item]], length: int | None, options: CollateOptions
    ) -> tuple[RowArrays, list[list[Picture]]]:
        """The rows' tokens, and the pictures of each sample that has any."""
        if not rows:
            raise SettingsError("a batch needs at least one row; an empty row is a filler")
        tokens = [[item.encoded for item in row] for row in rows]
        if any(encoded.forks for row in tokens for encoded in row):
            self.check_sharing()
        samples = [pictures for row in rows for item in row for pictures in self.pictures(item)]
        if options.padding_free:
            tokens, length = [[encoded for row in tokens for encoded in row]], None
        if self.needs.refusal and any(len(row) > 1 or row[0].forks for row in tokens if row):
            raise UnsupportedModelError(
                f"{self.needs.refusal}. So it can take only one sequence in a row, and no pairs "
                f"or keep_reasoning. {UNPACKED_REMEDY}"
            )
        would_be_seen = self.sees_all_images and any(tokens)
        adapters = self.media_adapters()
        filled = {"", *(adapters[each.layout.kind].token for sample in samples for each in sample)}
        for kind, is_wanted in ((IMAGE, options.dummy_image), (VIDEO, options.dummy_video)):
            if is_wanted and adapters[kind].token not in filled and not would_be_seen:
                encoded, picture = self._dummy(kind)
                min(tokens, key=lambda row: sum(each.tokens for each in row)).append(encoded)
                samples.append([picture])
        expanded = [[encoded.expanded() for encoded in row] for row in tokens]
        laid = assemble_rows(
            expanded, pad_id=self.pad_token_id, length=length, multiple=options.pad_to_multiple_of
        )
        return laid, samples

    def _as_targets(self, values: np.ndarray) -> np.ndarray:
        # What rolls round to the end belongs to a first token, which never has loss.
        return np.roll(values, -1, axis=1) if self.shift_labels else values


def _digest(value: Any) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(value, sort_keys=True, default=str).encode())


def _tensor(value: Any, options: CollateOptions) -> Any:
    value = torch.from_numpy(value) if isinstance(value, np.ndarray) else value
    return value.pin_memory() if isinstance(value, torch.Tensor) and pins(options) else value

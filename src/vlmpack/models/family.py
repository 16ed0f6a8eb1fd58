"""What vlmpack knows of one kind of model, as hooks and data."""

from collections.abc import Collection, Mapping, Sequence
from copy import copy
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from vlmpack.errors import BadRecordError, UnsupportedModelError
from vlmpack.memo import Memo
from vlmpack.models.adapters import MediaAdapter, adapted_layout, check_setting_names
from vlmpack.models.attention.isolation import ModelNeeds, check_one_sequence, needs_of
from vlmpack.models.encoding.boxes import BoxStyle
from vlmpack.models.encoding.chat_template import template_of
from vlmpack.models.encoding.image_layout import ImageLayout, Picture, dummy_picture
from vlmpack.models.encoding.samples import SampleEncoder
from vlmpack.models.options import CollateOptions, EncodeOptions
from vlmpack.models.pixels.image_ops import UNCHANGED, Normalization
from vlmpack.models.row_tensors import RowArrays
from vlmpack.planning.settings import Dummies
from vlmpack.sample import AUDIO, IMAGE, VIDEO, ImageSize, Sample, Settings


class Family:
    """The hooks that its `encoder` and a `Collator` call. By itself it serves text-only models.

    A family with images overrides `layout` and `image_arguments`. It owns the tokenizer that it
    is given: `family_for` hands it a copy.
    """

    name = "text"
    # Its id in saved states, which never changes. A class without one is known by its two names.
    saved_as = ("text", "Family")
    box_style = BoxStyle(is_native=False)
    has_two_way_prompt = False  # whether every token of a prompt sees all the others
    grid_positions = False  # whether `token_arguments` gives M-RoPE positions
    follows_forks = False  # whether a `token_arguments` of its own is right for shared prefixes
    shift_labels = False
    keeps_logits = True  # whether its models take `logits_to_keep`
    normalization: Normalization = UNCHANGED
    needs = ModelNeeds()  # of the model last checked, or as far as the processor shows them
    refusal: str | None = None  # why no model with this processor can be packed
    own_template: str | None = None  # in place of the processor's chat template
    varying_settings: tuple[str, ...] = ()  # those in which a mixture's sources may differ
    sees_all_images = False  # whether a row attends to the images that pad its batch
    is_transformers_model = True  # or else it may take only the plainest arguments
    video: Any = None  # its `VideoRules`, if it takes video
    audio: Any = None  # its `AudioRules`, if it takes audio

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
        self._layouts: Memo[tuple[Any, ...], ImageLayout] = Memo()
        template = self.own_template or template_of(processor, tokenizer)
        self.encoder = SampleEncoder(self, template, as_processor=processor is not None)
        self.token_ids = self.encoder.token_ids  # for each kind of media
        self.image_token_id: int | None = self.token_ids.get(IMAGE)
        fillers = (tokenizer.pad_token_id, tokenizer.eos_token_id, 0, 1)
        self.pad_token_id: int = next(
            each for each in fillers if each not in (None, *self.token_ids.values())
        )

    def media_adapters(self) -> dict[str, MediaAdapter]:
        """An adapter for each kind of media that the family takes, by the name of the kind."""
        token, placeholder = self.image_token, self._placeholder
        images = MediaAdapter(token, placeholder, self.layout, self.image_arguments, self.dummy)
        others = {VIDEO: self.video, AUDIO: self.audio}
        return {IMAGE: images} | {kind: rules.adapter() for kind, rules in others.items() if rules}

    def video_template(self) -> str | None:
        """The chat template for samples with video, or None if it is the usual one."""
        return None

    def layout(self, size: ImageSize, *, alone: bool) -> ImageLayout:
        """Say what an image becomes in the prompt.

        Args:
            size: Its width and height.
            alone: Whether its sample has no other image.

        Returns:
            Its tokens and tiles.

        Raises:
            ValueError: The model cannot take that shape, which makes the record bad.
        """
        raise BadRecordError(
            "image for a text-only model", "pass the processor of a vision-language model"
        )

    def image_arguments(
        self, samples: Sequence[Sequence[Picture]], options: CollateOptions
    ) -> dict[str, Any]:
        """Make the model's arguments for a batch's images.

        Args:
            samples: The images of each sample that has any, in the order of their tokens.
            options: The loader's choices, such as `pixels`.

        Returns:
            Tensors or NumPy arrays by argument name, such as `pixel_values`.
        """
        return {}

    def interleaved(self, rows: RowArrays, pictures: Sequence[Picture]) -> RowArrays:
        """Reorder tokens, for a model that takes a video's sound among its frames.

        Args:
            rows: The batch's tokens, as NumPy arrays of rows x length.
            pictures: Its media, in the order of their tokens.

        Returns:
            The rows as the model takes them.
        """
        return rows

    def token_arguments(self, rows: RowArrays, pictures: Sequence[Picture]) -> dict[str, Any]:
        """Make the arguments that have a value for each token, such as token types.

        Args:
            rows: The batch's tokens, as NumPy arrays of rows x length.
            pictures: Its media, in the order of their tokens.

        Returns:
            Arrays by argument name. They are added to the usual ones, or replace them.
        """
        return {}

    def separated(self, ids: NDArray[np.int32]) -> tuple[NDArray[np.int32], list[int]]:
        """Undo `interleaved`.

        Args:
            ids: One sequence's tokens as the model takes them.

        Returns:
            The tokens as a sample holds them, and where each video's sound starts.
        """
        return ids, []

    def image_settings(self) -> Mapping[str, Any]:
        """Everything that `layout` depends on, as JSON values by name."""
        return {}

    def dummy(self) -> Picture:
        """A grey image for a batch that has none. It costs no more than any sample's images do."""
        size = ImageSize(8, 8)
        return dummy_picture(self.layout(size, alone=True), size)

    def with_settings(self, settings: Settings) -> Self:
        """Follow a source's or a record's own settings, such as `max_pixels`.

        Args:
            settings: Pairs of a name and a value, sorted by name.

        Returns:
            The family for media with those settings.

        Raises:
            BadRecordError: The model has no such setting.
        """
        check_setting_names(dict(settings), ())
        return self

    def size_as_seen(self, layout: ImageLayout) -> ImageSize:
        """Give an image's size after resizing, for a `box_style` that counts in those pixels.

        Args:
            layout: What `layout` gave for the image.

        Returns:
            Its width and height.
        """
        raise NotImplementedError

    def arranged(self, sample: Sample) -> Sample:
        """Put a sample's parts in the order that the model was trained on.

        Args:
            sample: As it was read.

        Returns:
            The sample to encode.
        """
        return sample

    def check_media(self, kind: str) -> None:
        """Check the family on a kind of media, when the first sample with it is encoded.

        Args:
            kind: "image", "video" or "audio".

        Raises:
            UnsupportedModelError: The family would get it wrong.
        """

    def trial_layouts(self) -> list[Any]:
        """JSON values that an edit to the family would change, so that data is measured again."""
        return []

    @property
    def writes_bytes(self) -> bool:
        """Whether its adapters follow `uint8`. Any other's floats are turned back into bytes."""
        return type(self).image_arguments.__module__.startswith("vlmpack.")

    def planes_of(self, pixels: torch.Tensor) -> torch.Tensor:
        """View pixels by colour channel, so that they can be normalised.

        Args:
            pixels: The `pixel_values` of `image_arguments`.

        Returns:
            The same values in the shape (..., 3, height, width).
        """
        return pixels if pixels.ndim > 2 else pixels.reshape(len(pixels), 3, 1, -1)

    def call(self, text: str, images: Sequence[Any], **settings: Any) -> Any:
        """Run the processor itself, for the checks that compare the family with it.

        Args:
            text: A sample as the chat template writes it.
            images: Its images.
            **settings: The processor's other arguments.

        Returns:
            The processor's output, as tensors.
        """
        return self.tokenizer([text], add_special_tokens=False, return_tensors="pt")

    def audio_call(self, clips: Sequence[Picture]) -> dict[str, Any]:
        """Hand a sample's audio to `call`.

        Args:
            clips: Its clips, in order.

        Returns:
            The `settings` for `call`.
        """
        return {"audio": [clip.pixels for clip in clips], "sampling_rate": self.audio.rate}

    # The methods below are not hooks.

    def cached_layout(self, *key: Any) -> ImageLayout:
        """From a kind of media, its size, and whether its sample has no other."""
        return self._layouts.get(key, lambda: adapted_layout(self.media_adapters(), *key))

    def check_model(self, config: Any, *, packed: bool = True) -> None:
        """Check a model, and note what it needs for the loaders that are made from now on.

        Args:
            config: The model's configuration.
            packed: Whether it will get packed rows.

        Raises:
            UnsupportedModelError: This family's batches would train that model wrongly.
        """
        self.needs = self.for_model(config, packed=packed).needs

    def for_model(self, config: Any, *, packed: bool = True) -> Self:
        """A copy that knows the model's needs, after the checks of `check_model`."""
        if hasattr(config, "thinker_config"):
            raise UnsupportedModelError(
                f"a whole {config.model_type} can only generate. Train its thinker: pass "
                "model.thinker, or load that class by itself"
            )
        fitted = copy(self)
        fitted.needs = self.needs_of(config)
        if packed:
            fitted.needs.check_packing()
        check_one_sequence(config)
        expected = getattr(config, "image_token_id", None)
        if None not in (expected, self.image_token_id) and expected != self.image_token_id:
            raise UnsupportedModelError(
                f"the model takes images at token {expected}, but the processor writes token "
                f"{self.image_token_id}; use the processor that belongs to the model"
            )
        return fitted

    def needs_of(self, config: Any) -> ModelNeeds:
        needs = needs_of(config, grid=self.grid_positions)
        return replace(needs, refusal=self.refusal or needs.refusal)

    def dummies(self, kinds: Collection[str] = ()) -> Dummies:
        """What makes every batch run each encoder equally often, for data with media of `kinds`.

        Kinds that fill the same token have one dummy. A row with media may lack all kinds but one,
        so it keeps room for all dummies but the smallest. Without `kinds`, the family's first
        stands in.
        """
        first_kinds = {token: kind for kind, token in reversed(self.token_ids.items())}
        needed = {first_kinds[token] for kind, token in self.token_ids.items() if kind in kinds}
        chosen = [kind for kind in self.token_ids if kind in needed] or [*self.token_ids][:1]
        if not (sizes := sorted(self.encoder.dummy(kind).encoded.tokens for kind in chosen)):
            return Dummies()
        return Dummies(sizes[0], tuple(chosen), sum(sizes[1:]) or None)

    @property
    def padded_tokens(self) -> int | None:
        """The tokens that each clip counts for, if the audio tower spends as much on any."""
        return self.audio.padded_tokens if self.audio else None

    def check_sharing(self) -> None:
        """Raise UnsupportedModelError unless its `token_arguments` is right for trees."""
        if type(self).token_arguments is not Family.token_arguments and not self.follows_forks:
            raise UnsupportedModelError(
                f"{type(self).__name__}.token_arguments may take a tree for one sample; make it "
                "follow rows.segments and set follows_forks = True, or leave share_prefix out"
            )

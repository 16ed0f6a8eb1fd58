"""The bases of families that have a transformers processor, with or without tiles."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from transformers.image_processing_utils import get_size_dict

from vlmpack.compat import image_overrides, image_placeholder, torchvision_filter
from vlmpack.errors import BadRecordError, UnsupportedModelError
from vlmpack.memo import Memo
from vlmpack.models.adapters import check_setting_names
from vlmpack.models.encoding.image_layout import Picture, Pixels
from vlmpack.models.families.audio import AudioRules
from vlmpack.models.families.self_check import (
    COMPARISONS,
    EXTREME_SIZES,
    ORDINARY_SIZES,
    compare_with_processor,
)
from vlmpack.models.families.video import PIXEL_LIMITS, SAMPLING, VideoRules, write_frames
from vlmpack.models.family import Family
from vlmpack.models.options import CollateOptions, EncodeOptions
from vlmpack.models.pixels import image_ops
from vlmpack.models.row_tensors import RowArrays
from vlmpack.sample import IMAGE, SIZE_TYPES, VIDEO, ImageSize, Settings

_NOT_SETTINGS = {"chat_template", "image_processor_type", "processor_class", "video_processor"}


def settings_of(processor: Any) -> dict[str, Any]:
    """The image processor's settings, with those that the processor overrides when it calls it."""
    settings = {**processor.image_processor.to_dict(), **image_overrides(processor)}
    for name in ("size", "crop_size"):
        # A number or a pair that was assigned after construction. Calls read it in this way.
        if isinstance(settings.get(name), int | tuple | list):
            square = name != "size" or getattr(processor.image_processor, "default_to_square", True)
            settings[name] = get_size_dict(settings[name], default_to_square=square)
    return settings


class ProcessorFamily(Family):
    """The base of a family whose tokens and pixels must equal a transformers processor's.

    Args:
        processor: Its own copy, which it keeps as `self.processor`.
        options: Those for tokens and labels. Pass them on unchanged.
        image_token: The token that image features replace, if it is not the template's placeholder.
    """

    image_processors: tuple[str, ...] = ()  # the classes that the family follows; () for any
    extreme_sizes: Sequence[ImageSize] = EXTREME_SIZES  # for `check_tokens`
    tiling_setting: str | None = None  # the processor's switch, which `tiling` sets
    video_rules: Mapping[str, type[VideoRules]] = {}  # by the class of the video processor
    audio_rules: Mapping[str, type[AudioRules]] = {}  # by the class of the feature extractor

    def __init__(
        self, processor: Any, options: EncodeOptions, *, image_token: str | None = None
    ) -> None:
        self.processor = processor
        self.settings = settings_of(processor)
        self._changes: dict[str, Any] = {}
        self._variants: Memo[Settings, Self] = Memo()
        self.uses_pil = getattr(processor.image_processor, "backend", None) == "pil"
        self.normalization = image_ops.Normalization.of(self.settings)
        self.video = self._video_with({})
        rules = self.audio_rules.get(type(getattr(processor, "feature_extractor", None)).__name__)
        if rules and processor.audio_token in processor.tokenizer.get_added_vocab():
            self.audio = rules(processor)
        super().__init__(
            processor.tokenizer,
            options,
            image_token=image_token or str(processor.image_token),
            placeholder=image_placeholder(processor),
            processor=processor,
        )

    @classmethod
    def follows(cls, processor: Any) -> bool:
        """Say whether the family's arithmetic holds for a processor's settings.

        Args:
            processor: One of the class that the family is registered for.

        Returns:
            False to leave it to the general adapter, which runs the processor on every image.
        """
        if not cls.image_processors:
            return True
        settings = settings_of(processor)
        return (
            type(processor.image_processor).__name__.removesuffix("Pil") in cls.image_processors
            and bool(settings.get("do_resize"))
            and settings.get("resample") in image_ops.RESIZE_MODES
        )

    def with_settings(self, settings: Settings) -> Self:
        def make() -> Any:
            variant = copy(self)
            own = dict(settings)
            of_video = {name: own.pop(name) for name in (*SAMPLING, *PIXEL_LIMITS) if name in own}
            variant._changes = self.changes_for(own) if own else {}
            variant.video = self._video_with(of_video)
            variant.settings, variant._layouts = self.settings | variant._changes, Memo()
            return variant

        return self._variants.get(settings, make) if settings else self

    def _video_with(self, own: Mapping[str, Any]) -> VideoRules | None:
        processor = self.processor
        rules = self.video_rules.get(type(getattr(processor, "video_processor", None)).__name__)
        if rules is None:
            return None
        found = rules(processor, own, getattr(self, "tile_shape", (0, 0)))
        return found if found.token in processor.tokenizer.get_added_vocab() else None

    def check_media(self, kind: str) -> None:
        # Not when the family is made, so that a fault here keeps nobody from training on images.
        if kind in self.token_ids and (compare := COMPARISONS.get(kind)):
            compare(self)

    def token_types(self, rows: RowArrays) -> NDArray[np.uint8]:
        """0 for text, 1 for an image, 2 for a video and 3 for audio."""
        types = np.zeros(rows.input_ids.shape, np.uint8)
        for kind, token_id in self.token_ids.items():
            types[rows.input_ids == token_id] = 1 + list(SIZE_TYPES).index(kind)
        return types

    def changes_for(self, settings: dict[str, Any]) -> dict[str, Any]:
        """Translate a source's or a record's own settings for the image processor.

        Args:
            settings: By vlmpack's names, such as `tiling`.

        Returns:
            The same by the image processor's names.

        Raises:
            BadRecordError: The model has no such setting.
        """
        check_setting_names(settings, ["tiling"] if self.tiling_setting else [])
        return {str(self.tiling_setting): settings["tiling"]}

    def image_settings(self) -> Mapping[str, Any]:
        own = {
            key: value
            for key, value in vars(self.processor).items()
            if isinstance(value, str | int | float)
        }
        return {
            key: value
            for key, value in {**own, **self.settings}.items()
            if key not in _NOT_SETTINGS and not key.startswith("_") and value is not None
        }

    def trial_layouts(self) -> list[Any]:
        video = [self.video.settings, self.video_template()] if self.video else []
        return [*map(self._trial_layout, ORDINARY_SIZES), repr(video)]

    def _trial_layout(self, size: ImageSize) -> Any:
        try:
            layout = self.cached_layout(IMAGE, size, True)
        except BadRecordError as error:
            return error.cause
        return layout.parts, int(layout.tiles)

    def check_tokens(self) -> None:
        """Raise UnsupportedModelError unless a few trial samples get the processor's own ids."""
        is_known = bool(self.image_processors)
        compare_with_processor(self, self.processor, self.extreme_sizes, is_known=is_known)
        self.tokenizer.backend_tokenizer.no_padding()  # which some processors switch on

    def call(self, text: str, images: Sequence[Any], **settings: Any) -> Any:
        bos = self.tokenizer.bos_token
        return self.processor(
            text=[text],
            images=[list(images)] if images else None,
            add_special_tokens=not (bos and text.startswith(bos)),
            return_tensors="pt",
            **self._changes | settings,
        )

    @property
    def processor_module(self) -> Any:
        """The image processor's module, whose functions give an image's new size."""
        return sys.modules[type(self.processor.image_processor).__module__]

    @cached_property
    def resample(self) -> int:
        """The filter that the processor really resizes with."""
        asked: int = self.settings["resample"]
        return asked if self.uses_pil else torchvision_filter(asked)

    def resize(self, image: Pixels, height: int, width: int) -> Pixels:
        """Resize as the processor does. PIL and PyTorch can differ by a grey level on line art."""
        function = image_ops.resize_with_pil if self.uses_pil else image_ops.resize
        return function(image, height, width, self.resample)

    def is_exact(self, picture: Picture, options: CollateOptions) -> bool:
        """Whether to call the processor. A dummy may be smaller than anything that it makes."""
        return options.pixels == "exact" and not picture.is_dummy

    def process(
        self, samples: Sequence[Sequence[Pixels]], *, uint8: bool = False, **more: Any
    ) -> Any:
        """The image processor's own output for each sample's images."""
        kwargs = {**image_overrides(self.processor), **self._changes, **more}
        kwargs["return_tensors"] = "pt"
        if uint8:
            kwargs.update(do_rescale=False, do_normalize=False)
        images = [[Image.fromarray(pixels) for pixels in sample] for sample in samples]
        return self.processor.image_processor(images, **kwargs)


class TiledFamily(ProcessorFamily):
    """A `ProcessorFamily` whose vision tower takes tiles of one size.

    Its `pixel_values` have the shape (tiles, 3, height, width).

    Args:
        processor: As in `ProcessorFamily`.
        options: As in `ProcessorFamily`.
        image_token: As in `ProcessorFamily`.
    """

    @property
    def tile_shape(self) -> tuple[int, int]:
        """A tile's height and width."""
        return self.settings["size"]["height"], self.settings["size"]["width"]

    def canvases(self, picture: Picture) -> Iterable[Pixels]:
        """Resize an image to whole tiles, once or more.

        Args:
            picture: The decoded image, with its layout.

        Returns:
            Arrays of height x width x 3 in uint8. Each is cut into tiles row by row, and
            normalised.
        """
        yield self.resize(picture.pixels, *self.tile_shape)

    def squared(self, image: Pixels) -> Pixels:
        """The image in the middle of a square of the processor's mean colour."""
        side = max(image.shape[:2])
        colour = tuple(int(mean * 255) for mean in self.settings["image_mean"])
        return image_ops.centre_on(image, side, side, colour)

    def exact_tiles(self, picture: Picture, *, uint8: bool) -> torch.Tensor:
        """Run the image processor on one image, for `pixels="exact"`.

        Args:
            picture: The decoded image, with its layout.
            uint8: Whether to leave out rescaling and normalising.

        Returns:
            Its tiles, as (tiles, 3, height, width).
        """
        tiles: torch.Tensor = self.process([[picture.pixels]], uint8=uint8)["pixel_values"]
        return tiles.flatten(end_dim=-4)

    def image_arguments(
        self, samples: Sequence[Sequence[Picture]], options: CollateOptions
    ) -> dict[str, Any]:
        pictures = [picture for sample in samples for picture in sample]
        total = sum(picture.layout.tiles for picture in pictures)
        buffer = image_ops.pixel_buffer((total, 3, *self.tile_shape), options)
        normalization = self.normalization.on_host(options)
        free = buffer.numpy()
        for picture in pictures:
            out, free = free[: picture.layout.tiles], free[picture.layout.tiles :]
            own = picture.family or self
            if picture.layout.kind == VIDEO:
                written = write_frames(
                    picture.pixels, out, self.video.normalization.on_host(options)
                )
            elif self.is_exact(picture, options):
                tiles = own.exact_tiles(picture, uint8=options.uint8).numpy()
                written = len(tiles)
                out[:written] = tiles[: len(out)]
            else:
                written = 0
                for canvas in own.canvases(picture):
                    written += image_ops.write_tiles(canvas, out[written:], normalization)
            if written != len(out):
                raise UnsupportedModelError(
                    f"the {self.name} family predicted {len(out)} tiles for {picture.size}, "
                    f"but got {written}; its layout doesn't fit this processor"
                )
        return {"pixel_values": buffer}

    @property
    def writes_bytes(self) -> bool:
        """Not where frames and images share one tensor, and are normalised differently."""
        is_shared = self.video and self.video.token == self.image_token
        ours, theirs = self.normalization, (self.video if is_shared else self).normalization
        return super().writes_bytes and np.allclose(
            [ours.mean, ours.std], [theirs.mean, theirs.std]
        )

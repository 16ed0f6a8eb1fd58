"""mmdp's recipe: every image is one square and a fixed number of tokens."""

import copy
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from vlmpack.errors import SettingsError
from vlmpack.models.encoding.image_layout import ImageLayout, Picture, Pixels
from vlmpack.models.family import Family
from vlmpack.models.options import CollateOptions, EncodeOptions
from vlmpack.models.pixels import image_ops
from vlmpack.models.pretrained import load_tokenizer
from vlmpack.sample import ImageSize

_FILTERS = {name: resample for resample, name in image_ops.RESIZE_MODES.items()}


class FixedImageProcessor:
    """A processor for custom models: a tokenizer with a chat template, and square images.

    Batches hold `pixel_values` of (images, 3, image_size, image_size), from 0 to 1, and no mask.
    Your model must keep samples apart: tokens belong together where `(position_ids ==
    0).cumsum(-1)` is equal.

    Args:
        tokenizer: A tokenizer or its name. It is copied, so size the model's embeddings by
            `len(processor.tokenizer)`.
        image_size: The side that each image is resized to.
        image_tokens: How many times `image_token_id` stands for an image.
        shift_labels: Make `labels[i]` the target of position `i`, for a model that does not shift.
        image_token: By default the tokenizer's own, else `<|image|>`. It is added if missing.
        resample: "bilinear", "bicubic" or "lanczos".
        chat_template: Replaces the tokenizer's.

    Raises:
        SettingsError: An argument cannot work.
    """

    def __init__(
        self,
        tokenizer: Any,
        image_size: int = 256,
        image_tokens: int = 64,
        shift_labels: bool = False,
        *,
        image_token: str | None = None,
        resample: str = "bilinear",
        chat_template: str | None = None,
    ) -> None:
        for name, value in (("image_size", image_size), ("image_tokens", image_tokens)):
            if not isinstance(value, int) or value < 1:
                raise SettingsError(f"{name} must be a whole number above 0, not {value!r}")
        if resample not in _FILTERS:
            raise SettingsError(f"resample must be one of {', '.join(_FILTERS)}, not {resample!r}")
        if isinstance(tokenizer, str | os.PathLike):
            self.tokenizer = load_tokenizer(os.fspath(tokenizer))
        elif hasattr(tokenizer, "add_tokens"):
            self.tokenizer = copy.deepcopy(tokenizer)
        else:
            raise SettingsError(
                f"tokenizer must be a name, a folder or a tokenizer, not {type(tokenizer).__name__}"
            )
        if chat_template is not None:
            self.tokenizer.chat_template = chat_template
        self.image_token = str(image_token or getattr(self.tokenizer, "image_token", "<|image|>"))
        self.tokenizer.add_tokens([self.image_token], special_tokens=True)
        self.image_token_id: int = self.tokenizer.convert_tokens_to_ids(self.image_token)
        self.image_size = image_size
        self.image_tokens = image_tokens
        self.shift_labels = shift_labels
        self.resample = resample


class FixedFamily(Family):
    name = "fixed"
    saved_as = ("fixed", "FixedFamily")
    is_transformers_model = False
    normalization = image_ops.Normalization.of({"do_rescale": True, "rescale_factor": 1 / 255})

    def __init__(self, processor: FixedImageProcessor, options: EncodeOptions) -> None:
        super().__init__(processor.tokenizer, options, image_token=processor.image_token)
        self.made_from = processor
        self.shift_labels = processor.shift_labels
        self._side = processor.image_size
        self._resample = _FILTERS[processor.resample]
        self._layout = ImageLayout(parts=(processor.image_tokens,))

    def layout(self, size: ImageSize, *, alone: bool) -> ImageLayout:
        return self._layout

    def image_settings(self) -> Mapping[str, Any]:
        return {"side": self._side, "tokens": self._layout.runs, "resample": int(self._resample)}

    def image_arguments(
        self, samples: Sequence[Sequence[Picture]], options: CollateOptions
    ) -> dict[str, Any]:
        pictures = [picture for sample in samples for picture in sample]
        tiles = sum(picture.layout.tiles for picture in pictures)
        buffer = image_ops.pixel_buffer((tiles, 3, self._side, self._side), options)
        normalization = self.normalization.on_host(options)
        free = buffer.numpy()
        for picture in pictures:
            for canvas in self.canvases(picture, options):
                free = free[image_ops.write_tiles(canvas, free, normalization) :]
        return {"pixel_values": buffer}

    def canvases(self, picture: Picture, options: CollateOptions) -> Iterator[Pixels]:
        yield self.resized(picture.pixels, self._side, self._side, options)

    def resized(self, image: Pixels, height: int, width: int, options: CollateOptions) -> Pixels:
        # torchvision's Resize, which the recipe uses, hands a PIL image to PIL.
        resize = image_ops.resize_with_pil if options.pixels == "exact" else image_ops.resize
        return resize(image, height, width, self._resample)

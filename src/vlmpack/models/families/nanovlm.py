"""nanoVLM's prompt and tiles: a thumbnail, then a grid whose tiles are named by row and column."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import product
from typing import Any

import torch
from PIL.Image import Resampling

from vlmpack.errors import SettingsError
from vlmpack.models.encoding.image_layout import ImageLayout, Picture, Pixels, dummy_picture
from vlmpack.models.families.fixed import FixedFamily, FixedImageProcessor
from vlmpack.models.options import CollateOptions, EncodeOptions
from vlmpack.models.pixels import image_ops
from vlmpack.sample import ImageSize, MediaRef, Sample

_SETTINGS = ("vit_img_size", "mp_image_token_length", "max_img_size", "vlm_extra_tokens")


class NanoVLMProcessor(FixedImageProcessor):
    """nanoVLM's own prompt format and tiling: `NanoVLMProcessor(model.tokenizer, model.cfg)`.

    An image is a thumbnail and then tiles named by row and column. All images go before the first
    question, numbered if there are several. Batches hold `pixel_values` of (tiles, 3, side, side)
    from 0 to 1, and shifted `labels`.

    Args:
        tokenizer: The model's tokenizer.
        config: The model's configuration.
    """

    def __init__(self, tokenizer: Any, config: Any) -> None:
        if missing := [name for name in _SETTINGS if not getattr(config, name, None)]:
            raise SettingsError(
                f"config must be nanoVLM's VLMConfig, but this {type(config).__name__} has no "
                f"{missing[0]}. For a version that does not tile images, use FixedImageProcessor."
            )
        self.tokens: dict[str, str] = dict(config.vlm_extra_tokens)
        known: Mapping[str, int] = getattr(tokenizer, "get_added_vocab", dict)()
        if absent := [token for token in self.tokens.values() if token not in known]:
            raise SettingsError(f"The tokenizer has no token {absent[0]!r}. Pass model.tokenizer.")
        super().__init__(
            tokenizer,
            config.vit_img_size,
            config.mp_image_token_length,
            shift_labels=True,
            image_token=self.tokens.get("image_token"),
            resample="bicubic",
        )
        self.longest_side: int = config.max_img_size
        self.enlarges = bool(getattr(config, "resize_to_max_side_len", False))
        most, spare = divmod(self.longest_side, self.image_size)
        if spare or f"r{most}c{most}" not in self.tokens:
            raise SettingsError(
                f"max_img_size={self.longest_side} must be a whole number of tiles of "
                f"{self.image_size}, each with a token such as r1c1 in vlm_extra_tokens."
            )


class NanoVLMFamily(FixedFamily):
    name = "nanovlm"
    saved_as = ("nanovlm", "NanoVLMFamily")

    def __init__(self, processor: NanoVLMProcessor, options: EncodeOptions) -> None:
        super().__init__(processor, options)
        self._tokens, self._run = processor.tokens, processor.image_tokens
        self._longest, self._enlarges = processor.longest_side, processor.enlarges

    def arranged(self, sample: Sample) -> Sample:
        return _with_images_first(sample)

    def layout(self, size: ImageSize, *, alone: bool) -> ImageLayout:
        side, long, short = self._side, max(size), min(size)
        many = self._longest // side
        if not self._enlarges:
            many = min(many, math.ceil(long / side))
        # In floats and in this order: nanoVLM's rounding gives some shapes one more line of tiles.
        few = math.ceil(short * (many * side / long) / side)
        return self._grid(*((few, many) if size.width >= size.height else (many, few)))

    def _grid(self, rows: int, columns: int) -> ImageLayout:
        names = [f"r{r + 1}c{c + 1}" for r, c in product(range(rows), range(columns))]
        if "global_image_token" in self._tokens:
            names = ["global_image_token", *(names if len(names) > 1 else ())]
        if names[-1] not in self._tokens:
            raise ValueError(f"vlm_extra_tokens has no {names[-1]} for its last tile")
        parts = tuple(part for name in names for part in (self._tokens[name], self._run))
        return ImageLayout(parts=parts, tiles=len(names), grid=(rows, columns))

    def dummy(self) -> Picture:
        return dummy_picture(self._grid(1, 1))

    def image_settings(self) -> Mapping[str, Any]:
        own = {"longest": self._longest, "enlarges": self._enlarges, "names": self._tokens}
        return {**super().image_settings(), **own}

    def canvases(self, picture: Picture, options: CollateOptions) -> Iterator[Pixels]:
        (rows, columns), side = picture.layout.grid, self._side
        grid = self.resized(picture.pixels, rows * side, columns * side, options)
        if picture.layout.tiles > rows * columns:
            exact = options.pixels == "exact"
            yield (_shrunk_in_floats if exact else _shrunk)(grid, side)
        yield grid


def _shrunk(grid: Pixels, side: int) -> Pixels:
    return image_ops.resize(grid, side, side, Resampling.BILINEAR)


def _shrunk_in_floats(grid: Pixels, side: int) -> Pixels:
    planes = torch.from_numpy(grid).permute(2, 0, 1)[None].float()
    small = torch.nn.functional.interpolate(planes, (side, side), mode="bilinear", antialias=True)
    return small[0].permute(1, 2, 0).round().byte().numpy()


def _with_images_first(sample: Sample) -> Sample:
    """nanoVLM puts every image before the first question, and numbers them if there are several."""
    if not (media := sample.media):
        return sample
    front: list[str | MediaRef] = []
    for number, image in enumerate(media):
        front += [f"<image: {number}>", image] if len(media) > 1 else [image]
    first = next((at for at, turn in enumerate(sample.turns) if turn.role == "user"), 0)
    turns = (
        replace(turn, parts=(*(front if at == first else ()), turn.text))
        for at, turn in enumerate(sample.turns)
    )
    return replace(sample, turns=tuple(turns))
